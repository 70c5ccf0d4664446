#include "backends/cuda/mma/attention.h"
#include "backends/cuda/mma/attention_queries.cuh"

// Bound by the tensor cores, and at small heads by the exponentials too. With dropout, bound by the integer work of the
// mask.

namespace whelp::cuda::mma {
namespace {

constexpr Tiling forward_tiling(int dim) {
  if (dim == 64) return {.dim = dim, .strips = 2, .step = 64, .held = 3, .blocks = 2};
  if (dim == 96) return {.dim = dim, .strips = 2, .step = 64, .held = 1, .blocks = 2};
  if (dim == 128) return {.dim = dim, .strips = 2, .step = 64, .held = 0, .blocks = 2};
  if (dim == 256) return {.dim = dim, .strips = 1, .step = 32, .held = 8, .blocks = 2};
  return {.dim = dim, .strips = 1, .step = 32, .held = 8, .blocks = 2, .parts = 2};
}

template <Tiling kTiling>
struct ForwardTiles {
  typename QueryBlock<kTiling>::OwnTile queries;
  typename QueryBlock<kTiling>::StepTile keys, values;
};

/// The softmax of a lane's rows, over the keys so far.
template <int kRows>
struct OnlineSoftmax {
  float exponent_scale;
  /// What is taken from a row's exponents. It starts finite, as a row may see nothing in its first steps.
  Floats<kRows> top = filled<kRows>(-1e30F);
  /// This lane's part of the denominator.
  Floats<kRows> total = filled<kRows>(0);

  __device__ float weight(float score, int r) const { return power_of_two(fmaf(score, exponent_scale, -top[r])); }

  /// A top need not be its row's highest exponent, as long as the weights fit f16. So most steps leave y alone.
  template <typename Scores, typename Results>
  __device__ void make_room(Scores& scores, Results& y) {
    constexpr float kHeadroom = 8;
    Floats<kRows> highest = filled<kRows>(-INFINITY);
    scores.for_each([&](float score, int r, int) { highest[r] = fmaxf(highest[r], score); });
    bool fits = true;
#pragma unroll
    for (int r = 0; r < kRows; ++r) fits &= fmaf(highest[r], exponent_scale, -top[r]) <= kHeadroom;
    if (__all_sync(kAllLanes, fits)) return;

    Floats<kRows> shrink;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float raised = fmaxf(top[r], lanes_max<4>(highest[r]) * exponent_scale);
      shrink[r] = power_of_two(top[r] - raised);
      top[r] = raised;
      total[r] *= shrink[r];
    }
    y.for_each([&](float& sum, int r, int) { sum *= shrink[r]; });
  }
};

template <typename T, int kDim>
__global__ __launch_bounds__(kThreads,
                             forward_tiling(kDim).blocks) void forward_kernel(const __grid_constant__ Problem p) {
  constexpr Tiling kTiling = forward_tiling(kDim);
  using Block = QueryBlock<kTiling>;
  using Scores = typename Block::Scores;
  auto& tiles = shared_memory<ForwardTiles<kTiling>>();
  Block block(p);
  const Head keys = p.keys(p.qkv, block.sequence, block.kv_head);
  const Head values = p.values(p.qkv, block.sequence, block.kv_head);
  tiles.queries.start_copy(p.queries(p.qkv, block.sequence, block.head), block.first);
  tiles.keys.start_copy(keys, block.start);
  block.read_positions();
  await_tiles();

  const OwnVectors<T, kTiling, Block::kRows> queries(tiles.queries, block.own_strip);
  OnlineSoftmax<Block::kLaneRows> softmax{p.exponent_scale};
  typename Block::Sums y = {};
  const auto score_keys = [&](int key) {
    Scores scores = queries.dots(tiles.keys);
    block.mask_scores(scores, key);
    softmax.make_room(scores, y);
    // What is dropped is counted here and then hidden, so that no branch parts the exponentials from the MMA.
    block.for_dropout_mask(scores, key, [&](float& score, int r, bool kept) {
      softmax.total[r] += softmax.weight(kept ? -INFINITY : score, r);
      score = kept ? score : -INFINITY;
    });
    return scores;
  };
  const auto mix_values = [&](Scores& scores, int) {
    scores.for_each([&](float& score, int r, int) {
      score = softmax.weight(score, r);
      softmax.total[r] += score;
    });
    mix<T>(y, scores, tiles.values, block.part);
  };
  block.walk(tiles.keys, keys, score_keys, tiles.values, values, mix_values);

  Floats<Block::kLaneRows> factors;
#pragma unroll
  for (int r = 0; r < Block::kLaneRows; ++r) {
    const float total = lanes_sum<4>(softmax.total[r]);
    factors[r] = __fdividef(p.kept_scale, total);
    if (block.part > 0 || first_column() > 0 || block.query(r) >= p.length) continue;
    p.log_sums[p.query_index(block.sequence, block.head, block.query(r))] =
        (softmax.top[r] + __log2f(total)) * std::numbers::ln2_v<float>;
  }
  y.for_each([&](float& sum, int r, int) { sum *= factors[r]; });
  tiles.queries.template write_through<T>(block.own_strip, block.part, y, p.results(p.y, block.sequence, block.head),
                                          block.own_first);
}

}  // namespace

bool takes(const op::Attention& attention, const Instruction& call) {
  const DType dtype = call.inputs[op::Attention::kQkv].dtype;
  const int64_t head_size = HeadSizes(attention, call).head_size;
  return (dtype == DType::bf16 || dtype == DType::f16) && head_size % kChunkElements == 0 &&
         head_size <= op::Attention::kMaxHeadSize;
}

Launch attention_forward(const op::Attention& attention, const Instruction& call) {
  using Op = op::Attention;
  Problem p = problem_of(attention, call);
  p.y = pointer<Chunk>(call.outputs[Op::kY]);
  p.log_sums = pointer<float>(call.outputs[Op::kLogSums]);
  return with_heads(p, call.inputs[Op::kQkv].dtype, [&]<typename T, int kDim>() {
    constexpr Tiling kTiling = forward_tiling(kDim);
    return launcher(forward_kernel<T, kDim>,
                    p.geometry(attention.heads, QueryBlock<kTiling>::kRows, sizeof(ForwardTiles<kTiling>)), p);
  });
}

}  // namespace whelp::cuda::mma
