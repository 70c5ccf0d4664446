#include "backends/cuda/mma/attention.h"
#include "backends/cuda/mma/attention_queries.cuh"

// One kernel owns queries and one owns keys: that costs the scores and their gradients twice, but needs no atomics.
// Both are bound by the tensor cores, or where those are as fast as an H100's, by reading shared memory.

namespace whelp::cuda::mma {
namespace {

constexpr Tiling query_tiling(int dim) {
  if (dim == 64) return {.dim = dim, .strips = 2, .step = 64, .held = 0, .blocks = 2};
  if (dim == 96) return {.dim = dim, .strips = 2, .step = 32, .held = 1, .blocks = 2};
  if (dim == 128) return {.dim = dim, .strips = 2, .step = 32, .held = 0, .blocks = 2};
  if (dim == 256) return {.dim = dim, .strips = 1, .step = 32, .held = 2, .blocks = 2};
  return {.dim = dim, .strips = 1, .step = 16, .held = 4, .blocks = 2, .parts = 2};
}

constexpr Tiling key_tiling(int dim) {
  if (dim == 64) return {.dim = dim, .strips = 2, .step = 64, .held = 0, .blocks = 3};
  if (dim == 96) return {.dim = dim, .strips = 2, .step = 64, .held = 3, .blocks = 2};
  if (dim == 128) return {.dim = dim, .strips = 2, .step = 32, .held = 4, .blocks = 2};
  if (dim == 256) return {.dim = dim, .strips = 1, .step = 32, .held = 8, .blocks = 2};
  return {.dim = dim, .strips = 1, .step = 16, .held = 12, .blocks = 2, .parts = 2};
}

template <Tiling kTiling>
struct QueryGradTiles {
  typename QueryBlock<kTiling>::OwnTile queries, dy;
  typename QueryBlock<kTiling>::StepTile keys, values;
};

/// Of two heads' vectors of token t, by the four lanes that share a row.
template <typename T, int kDim>
__device__ float dot(const Head& a, const Head& b, int t) {
  float sum = 0;
#pragma unroll
  for (int along = 0; along < kDim / kChunkElements; along += 4) {
    const int chunk = along + lane() % 4;
    const bool present = t < a.length && chunk < a.chunks;
    const Chunk left = present ? a[t][chunk] : Chunk{};
    const Chunk right = present ? b[t][chunk] : Chunk{};
    const auto pair_dot = [](uint32_t u, uint32_t v) {
      return unpack<T>(u).x * unpack<T>(v).x + unpack<T>(u).y * unpack<T>(v).y;
    };
    sum +=
        pair_dot(left.x, right.x) + pair_dot(left.y, right.y) + pair_dot(left.z, right.z) + pair_dot(left.w, right.w);
  }
  return lanes_sum<4>(sum);
}

/// Works out the notes of a lane's queries, and leaves them in the scratch with the strips' lowest keys.
template <typename T, Tiling kTiling>
__device__ void take_notes(const Problem& p, const QueryBlock<kTiling>& block, QueryNote (&notes)[2 * kTiling.strips]) {
  const Head y = p.results(p.y, block.sequence, block.head);
  const Head dy = p.results(p.dy, block.sequence, block.head);
  const int64_t head_start = p.query_index(block.sequence, block.head, 0);
#pragma unroll
  for (int r = 0; r < 2 * kTiling.strips; ++r) {
    const int t = block.query(r);
    notes[r] = {.log2_sum = t < p.length ? p.log_sums[head_start + t] * std::numbers::log2e_v<float> : 0,
                .mean_dp = dot<T, kTiling.dim>(y, dy, t),
                .first_key = block.first_keys[r]};
  }
  if (block.part > 0) return;
#pragma unroll
  for (int r = 0; r < 2 * kTiling.strips; ++r) {
    if (first_column() == 0 && block.query(r) < p.length) p.notes[head_start + block.query(r)] = notes[r];
  }
  if (block.head > 0) return;
#pragma unroll
  for (int i = 0; i < kTiling.strips; ++i) {
    const int lowest = __reduce_min_sync(kAllLanes, min(block.first_keys[2 * i], block.first_keys[2 * i + 1]));
    const int strip = block.own_first / kSide + i;
    if (lane() == 0 && strip < p.strips) p.lowest_keys[int64_t{block.sequence} * p.strips + strip] = lowest;
  }
}

template <typename T, int kDim>
__global__ __launch_bounds__(kThreads,
                             query_tiling(kDim).blocks) void query_grad_kernel(const __grid_constant__ Problem p) {
  constexpr Tiling kTiling = query_tiling(kDim);
  using Block = QueryBlock<kTiling>;
  using Scores = typename Block::Scores;
  auto& tiles = shared_memory<QueryGradTiles<kTiling>>();
  Block block(p);
  const Head keys = p.keys(p.qkv, block.sequence, block.kv_head);
  const Head values = p.values(p.qkv, block.sequence, block.kv_head);
  tiles.queries.start_copy(p.queries(p.qkv, block.sequence, block.head), block.first);
  tiles.dy.start_copy(p.results(p.dy, block.sequence, block.head), block.first);
  tiles.values.start_copy(values, block.start);
  block.read_positions();
  QueryNote notes[Block::kLaneRows];
  take_notes<T>(p, block, notes);
  await_tiles();

  const OwnVectors<T, kTiling, Block::kRows> queries(tiles.queries, block.own_strip), dy(tiles.dy, block.own_strip);
  typename Block::Sums dq = {};
  const auto differentiate_weights = [&](int key) {
    Scores dp = dy.dots(tiles.values);
    block.for_dropout_mask(dp, key, [&](float& element, int, bool kept) { element *= kept ? p.kept_scale : 0; });
    return dp;
  };
  const auto mix_keys = [&](Scores& dp, int key) {
    Scores scores = queries.dots(tiles.keys);
    block.mask_scores(scores, key);
    scores.for_each([&](float& score, int r, int c) {
      score = power_of_two(fmaf(score, p.exponent_scale, -notes[r].log2_sum)) * (dp(r, c) - notes[r].mean_dp);
    });
    mix<T>(dq, scores, tiles.keys, block.part);
  };
  block.walk(tiles.values, values, differentiate_weights, tiles.keys, keys, mix_keys);

  dq.for_each([&](float& sum, int, int) { sum *= p.scale; });
  tiles.queries.template write_through<T>(block.own_strip, block.part, dq,
                                          p.queries(p.dqkv, block.sequence, block.head), block.own_first);
}

/// A block's tile of keys of one head, as one of its warps sees it. Its scores have a row for each key.
///
/// Two warps share their keys. One makes the probabilities from k · q and sums dv. The other makes dp from v · dy, is
/// handed the probabilities, and sums dk. With one set of sums each, a warp has the registers for twice the rows.
template <typename T, Tiling kTiling>
struct KeyBlock {
  static constexpr int kPairs = kWarps / 2;
  static constexpr int kWarpRows = kTiling.strips * kSide;
  static constexpr int kRows = kPairs / kTiling.parts * kWarpRows;
  static constexpr int kSlices = kTiling.step / kSide;
  using Scores = Accumulators<kTiling.strips, kTiling.step>;

  /// Queries past the end are all zeros, with their notes, and so add nothing.
  struct Stage {
    Tile<kTiling.step, kTiling.dim> queries, dy;
    QueryNote notes[kTiling.step];

    __device__ const QueryNote& note(int c) const { return (notes + first_column())[column_offset(c)]; }
  };
  struct Shared {
    Tile<kRows, kTiling.dim> keys, values;
    Stage stages[2];
    union {
      int ends[kWarps];
      /// A probability that is dropped is negative.
      Fragment probabilities[kPairs][kTiling.strips][kSlices][kWarp];
    };
  };

  /// Some queries of one of the heads that share the keys.
  struct Step {
    int first, member;
  };

  const Problem& p;
  Shared& shared = shared_memory<Shared>();
  Place place{p, p.kv_heads};
  int sequence = place.sequence, kv_head = place.head;
  int first = place.tile * kRows;
  int pair = warp() % kPairs;
  bool sums_dv = warp() < kPairs;
  int part = pair % kTiling.parts;
  int own_strip = pair / kTiling.parts * kTiling.strips;
  int own_first = first + own_strip * kSide;

  __device__ explicit KeyBlock(const Problem& p) : p(p) {}

  __device__ int key(int r) const { return own_first + first_row() + row_offset(r); }
  __device__ int head(Step step) const { return kv_head * p.attention.group + step.member; }
  __device__ Step after(Step step) const {
    return step.member + 1 < p.attention.group ? Step{step.first, step.member + 1} : Step{step.first + kTiling.step, 0};
  }

  __device__ void start_copy(Stage& stage, Step step) const {
    stage.queries.start_copy(p.queries(p.qkv, sequence, head(step)), step.first);
    stage.dy.start_copy(p.results(p.dy, sequence, head(step)), step.first);
    if (threadIdx.x >= kTiling.step) return;
    const int t = step.first + static_cast<int>(threadIdx.x);
    copy_async(shared_address(&stage.notes[threadIdx.x]), p.notes + p.query_index(sequence, head(step), t),
               t < p.length);
  }

  /// No query from there on sees any of the block's keys. It is a barrier.
  __device__ int find_end() const {
    const int* lowest_keys = p.lowest_keys + int64_t{sequence} * p.strips;
    int end = 0;
    for (int strip = first / kSide + static_cast<int>(threadIdx.x); strip < p.strips; strip += kThreads) {
      if (lowest_keys[strip] < first + kRows) end = (strip + 1) * kSide;
    }
    end = __reduce_max_sync(kAllLanes, end);
    if (lane() == 0) shared.ends[threadIdx.x / kWarp] = end;
    __syncthreads();
    return __reduce_max_sync(kAllLanes, shared.ends[lane() % kWarps]);
  }

  /// Whether any of the step's queries sees any of the warp's keys, and whether all see all.
  struct Sight {
    bool any, all;
  };
  __device__ Sight sight(const Stage& stage, Step step) const {
    int lowest = stage.notes[lane() % kTiling.step].first_key;
    int highest = lowest;
#pragma unroll
    for (int column = kWarp; column < kTiling.step; column += kWarp) {
      lowest = min(lowest, stage.notes[column + lane()].first_key);
      highest = max(highest, stage.notes[column + lane()].first_key);
    }
    const int own_last = own_first + kWarpRows - 1;
    return {.any = __any_sync(kAllLanes, lowest <= own_last && own_first < step.first + kTiling.step) != 0,
            .all = __all_sync(kAllLanes, highest <= own_first && own_last <= step.first) != 0};
  }

  __device__ void mask_scores(Scores& scores, const Stage& stage, Step step) const {
    scores.for_each([&](float& score, int r, int c) {
      if (key(r) < stage.note(c).first_key || column_offset(c) < key(r) - step.first - first_column())
        score = -INFINITY;
    });
  }

  __device__ void negate_dropped(Scores& probabilities, Step step) const {
    // Each lane computes the masks of a few queries for all.
    constexpr int kMasks = std::max(kTiling.step / kWarp, 1);
    DropoutRow masks[kMasks];
#pragma unroll
    for (int i = 0; i < kMasks; ++i) {
      masks[i] = p.dropout_row(sequence, head(step), step.first + i * kWarp + lane());
    }
#pragma unroll
    for (int c = 0; c < Scores::kColumns; ++c) {
      DropoutRow mask = masks[c / (kWarp / 4)];
      mask.offset = __shfl_sync(kAllLanes, mask.offset, first_column() + column_offset(c) % kWarp);
      mask.salt = __shfl_sync(kAllLanes, mask.salt, first_column() + column_offset(c) % kWarp);
#pragma unroll
      for (int r = 0; r < Scores::kRows; ++r) {
        if (!mask.keeps(key(r))) probabilities(r, c) = -probabilities(r, c);
      }
    }
  }

  /// Turns k · q into probabilities, and leaves them for the other warp of the pair.
  __device__ void hand_over(Scores& scores, const Stage& stage, Step step) const {
    scores.for_each([&](float& score, int, int c) {
      score = power_of_two(fmaf(score, p.exponent_scale, -stage.note(c).log2_sum));
    });
    if (p.attention.dropout.active()) negate_dropped(scores, step);
#pragma unroll
    for (int strip = 0; strip < kTiling.strips; ++strip) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const Fragment rounded = scores.template rounded<T>(strip, slice);
        copy_words<uint32_t, 4>(&shared.probabilities[pair][strip][slice][lane()], &rounded);
      }
    }
  }

  /// Turns v · dy into the gradients of the scores.
  template <bool kDropout>
  __device__ void differentiate(Scores& dp, const Stage& stage) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int strip = 0; strip < kTiling.strips; ++strip) {
        const Fragment handed = fetch<4>(shared.probabilities[pair][strip][slice][lane()].elements);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int c = 4 * slice + i / 4 * 2 + i % 2;
          const float2 two = unpack<T>(handed[i / 2]);
          const float probability = i % 2 == 0 ? two.x : two.y;
          float& element = dp(2 * strip + i / 2 % 2, c);
          if constexpr (kDropout) element *= probability > 0 ? p.kept_scale : 0;
          element = fabsf(probability) * (element - stage.note(c).mean_dp);
        }
      }
    }
  }

  /// From a warp's dot products, or its probabilities, to what it sums the stage's vectors with.
  __device__ void weigh(Scores& scores, const Stage& stage) const {
    if (!p.attention.dropout.active()) {
      if (!sums_dv) differentiate<false>(scores, stage);
    } else if (sums_dv) {
      scores.for_each([](float& probability, int, int) { probability = fmaxf(probability, 0); });
    } else {
      differentiate<true>(scores, stage);
    }
  }
};

template <typename T, int kDim>
__global__ __launch_bounds__(kThreads,
                             key_tiling(kDim).blocks) void key_grad_kernel(const __grid_constant__ Problem p) {
  constexpr Tiling kTiling = key_tiling(kDim);
  using Block = KeyBlock<T, kTiling>;
  const Block block(p);
  auto& shared = block.shared;
  typename Block::Step step{block.first, 0};
  shared.keys.start_copy(p.keys(p.qkv, block.sequence, block.kv_head), block.first);
  shared.values.start_copy(p.values(p.qkv, block.sequence, block.kv_head), block.first);
  block.start_copy(shared.stages[0], step);
  const int end = block.find_end();
  await_tiles();

  auto& own_tile = block.sums_dv ? shared.keys : shared.values;
  const OwnVectors<T, kTiling, Block::kRows> own(own_tile, block.own_strip);
  Accumulators<kTiling.strips, kTiling.part_columns()> sums = {};
  for (int turn = 0; step.first < end; turn ^= 1, step = block.after(step)) {
    if (block.after(step).first < end) block.start_copy(shared.stages[turn ^ 1], block.after(step));
    const auto& stage = shared.stages[turn];
    const auto sight = block.sight(stage, step);
    typename Block::Scores scores = {};
    if (sight.any) {
      scores = own.dots(block.sums_dv ? stage.queries : stage.dy);
      if (block.sums_dv) {
        if (!sight.all) block.mask_scores(scores, stage, step);
        block.hand_over(scores, stage, step);
      }
    }
    __syncthreads();
    if (sight.any) {
      block.weigh(scores, stage);
      mix<T>(sums, scores, block.sums_dv ? stage.dy : stage.queries, block.part);
    }
    await_tiles();
  }

  const float factor = block.sums_dv ? p.kept_scale : p.scale;
  sums.for_each([&](float& sum, int, int) { sum *= factor; });
  const Head target =
      block.sums_dv ? p.values(p.dqkv, block.sequence, block.kv_head) : p.keys(p.dqkv, block.sequence, block.kv_head);
  own_tile.template write_through<T>(block.own_strip, block.part, sums, target, block.own_first);
}

/// The scratch holds the notes, and then the lowest keys.
int64_t note_count(const op::Attention& attention, const Instruction& call) {
  return call.inputs[op::AttentionGrad::kQkv].rows() * attention.heads;
}

}  // namespace

int64_t attention_backward_scratch_bytes(const op::Attention& attention, const Instruction& call) {
  const int64_t sequences = call.inputs[op::AttentionGrad::kQkv].rows() / attention.length;
  return note_count(attention, call) * int64_t{sizeof(QueryNote)} +
         sequences * ceil_div(attention.length, kSide) * int64_t{sizeof(int)};
}

Launch attention_backward(const op::Attention& attention, const Instruction& call) {
  using Op = op::AttentionGrad;
  Problem p = problem_of(attention, call);
  p.y = pointer<Chunk>(call.inputs[Op::kY]);
  p.log_sums = pointer<float>(call.inputs[Op::kLogSums]);
  p.dy = pointer<Chunk>(call.inputs[Op::kDy]);
  p.dqkv = pointer<Chunk>(call.outputs[0]);
  p.notes = pointer<QueryNote>(call.scratch);
  p.lowest_keys = reinterpret_cast<int*>(p.notes + note_count(attention, call));

  const auto by_queries = [&]<typename T, int kDim>() {
    constexpr Tiling kTiling = query_tiling(kDim);
    return launcher(query_grad_kernel<T, kDim>,
                    p.geometry(attention.heads, QueryBlock<kTiling>::kRows, sizeof(QueryGradTiles<kTiling>)), p);
  };
  const auto by_keys = [&]<typename T, int kDim>() {
    using Block = KeyBlock<T, key_tiling(kDim)>;
    return launcher(key_grad_kernel<T, kDim>, p.geometry(p.kv_heads, Block::kRows, sizeof(typename Block::Shared)), p);
  };
  const DType dtype = call.inputs[Op::kQkv].dtype;
  return in_order({with_heads(p, dtype, by_queries), with_heads(p, dtype, by_keys)});
}

}  // namespace whelp::cuda::mma
