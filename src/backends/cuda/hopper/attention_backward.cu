#include "backends/cuda/column_sums.h"
#include "backends/cuda/hopper/attention.h"
#include "backends/cuda/hopper/attention_queries.cuh"
#include "backends/cuda/hopper/warp_sums.cuh"

// Bound by the matrix units, or with dropout by the integer work of the mask. One pass owns queries and one owns keys.
// That takes seven products where five would do, but every gradient is summed in registers and written once: there
// are no atomics, no f32 sums in memory, and no passes to clear and to round them.
//
// A score's gradient is p · (dp where kept + the query's shift). The scales of scores and of dropout come at the end.

namespace whelp::cuda::hopper {
namespace {

constexpr int kWarpsPerTile = kTileRows / kWarpRows;

/// Of a finished gradient, whose rows past the end are zeros. `head` counts among those of qkv.
__device__ void sum_columns_of(const Sums& gradient, const Problem& p, const Task& task, int head) {
  if (p.partial_sums == nullptr) return;
  WarpSums<kHeadSize / 8> totals;
#pragma unroll
  for (int i = 0; i < kSums; i += 2) totals.add(i / 4, {gradient[i], gradient[i + 1]});
  const int64_t group =
      (int64_t{task.sequence} * p.tiles + task.tile) * kWarpsPerTile + first_row_of_warp() / kWarpRows;
  totals.store(p.partial_sums + (group * (p.heads + 2 * p.key_heads) + head) * kHeadSize, kHeadSize);
}

/// Gives dq, and the notes for KeyGrad.
template <bool kDropout>
struct QueryGrad : QueryPass<kDropout, 2> {
  using Base = QueryPass<kDropout, 2>;
  using Base::p, Base::task, typename Base::Stage;
  static constexpr int kRegisters = 232;
  static constexpr bool kLastFirst = false;

  struct Own {
    Tile queries, dy, y;
    QueryNotes notes;
    float log2_sums[kTileRows];
  };

  __device__ static void load_own(const Problem& p, const Task& task, Own& own, Barrier landed) {
    landed.arrive_expecting(3 * sizeof(Tile));
    load_box(address_of(&own.queries), p.qkv, task.corner(task.head), landed);
    load_box(address_of(&own.dy), p.dy, task.corner(task.head), landed);
    load_box(address_of(&own.y), p.y, task.corner(task.head), landed);
  }

  __device__ static void take_notes(const Problem& p, const Task& task, Own& own) {
#pragma unroll
    for (int i = 0; i < kTileRows / kWarp; ++i) {
      const int row = i * kWarp + lane();
      const int t = task.tile * kTileRows + row;
      own.log2_sums[row] = t < p.length ? p.log_sum(task.sequence, task.head, t) * kLog2E : 0;
    }
    Base::note_masks(p, task, own.notes, p.notes_of(task.sequence, task.head, task.tile));
  }

  Side queries, dy;
  Sums scores, dp;
  Side dscores;
  Sums dq = {};
  Floats<2> log2_sums, dp_shifts;

  __device__ QueryGrad(const Problem& p, const Task& task, const Own& own) : Base(p, task, own.notes) {
    Side y;
    load_side(queries, own.queries);
    load_side(dy, own.dy);
    load_side(y, own.y);
    Floats<2> dots = filled<2>(0);
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const float2 a = unpacked(dy[i / 4][i % 4]);
      const float2 b = unpacked(y[i / 4][i % 4]);
      dots[i % 2] = fmaf(a.x, b.x, fmaf(a.y, b.y, dots[i % 2]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      log2_sums[half] = own.log2_sums[own_row(half)];
      dp_shifts[half] = lanes_sum<4>(dots[half]) * (p.mask.site.rate - 1);
      if (first_column() > 0) continue;
      p.notes_of(task.sequence, task.head, task.tile).note_softmax(own_row(half), log2_sums[half], dp_shifts[half]);
    }
  }

  __device__ void start_scores(const Stage& stage) {
    start_dots(scores, queries, stage.keys);
    start_dots(dp, dy, stage.values);
  }

  __device__ void weigh(const Stage&, int step) {
    pin(scores);
    pin(dp);
    Base::hide(scores, step);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float probability = power_of_two(fmaf(scores[i], kExponentScale, -log2_sums[half_of(i)]));
      const float shift = dp_shifts[half_of(i)];
      scores[i] = probability * (!kDropout || Base::keeps(step, i) ? dp[i] + shift : shift);
    }
    pin(scores);
  }

  __device__ void round() {
    pin(dq);
    round_to_side(dscores, scores);
    pin(dscores);
  }

  __device__ void start_sums(const Stage& stage) { start_mix(dq, dscores, stage.keys); }

  __device__ void finish(Tile (&staging)[1]) {
    pin(dq);
    round_to_tile(staging[0], dq, filled<2>(kScoreScale * p.kept_scale));
    store_tiles(p.result, staging, {task.corner(task.head)});
    sum_columns_of(dq, p, task, task.head);
  }
};

/// Gives dk and dv. Its scores are transposed: a row is a key. A step is a tile of queries of one head, and the heads
/// of a group take turns. Queries past the end are all zeros, and add nothing.
template <bool kDropout>
struct KeyGrad {
  static constexpr int kTeams = 2;
  static constexpr int kRegisters = kDropout ? 232 : 240;
  /// What QueryGrad read last is still in the L2 cache.
  static constexpr bool kLastFirst = true;

  struct Own {
    Tile keys, values;
  };
  struct Stage {
    Tile queries, dy;
    QueryNotes notes;
  };
  using Staging = Tile[2];

  static constexpr int heads(const Problem& p) { return p.key_heads; }
  __device__ static int tile_at(const Problem&, int place) { return place; }

  /// By a whole warp.
  __device__ static Steps steps_of(const Problem& p, const Item& item) {
    const int first_tile = item.rank * kTeams;
    int last_tile = p.tiles - 1;
    if (p.positions != nullptr) {
      last_tile = 0;
      for (int tile = first_tile + lane(); tile < p.tiles; tile += kWarp) {
        if (p.notes_of(item.sequence, 0, tile).lowest < (first_tile + kTeams) * kTileRows) last_tile = tile;
      }
      last_tile = __reduce_max_sync(kAllLanes, last_tile);
    }
    return {first_tile * p.group, (last_tile + 1) * p.group};
  }
  __device__ static Steps steps_of(const Problem& p, int tile, Steps all) { return {tile * p.group, all.end}; }

  __device__ static void load_stage(const Problem& p, const Item& item, int step, Stage& stage, Barrier landed) {
    const int tile = step / p.group;
    const Corner corner{0, tile * kTileRows, item.head * p.group + step % p.group, item.sequence};
    const uint32_t note_bytes = kDropout                 ? sizeof(QueryNotes)
                                : p.positions != nullptr ? offsetof(QueryNotes, dropout)
                                                         : offsetof(QueryNotes, lowest);
    landed.arrive_expecting(2 * sizeof(Tile) + note_bytes);
    load_box(address_of(&stage.queries), p.qkv, corner, landed);
    load_box(address_of(&stage.dy), p.dy, corner, landed);
    load_bytes(address_of(&stage.notes), &p.notes_of(item.sequence, corner.head, tile), note_bytes, landed);
  }

  __device__ static void load_own(const Problem& p, const Task& task, Own& own, Barrier landed) {
    landed.arrive_expecting(sizeof(Own));
    load_box(address_of(&own.keys), p.qkv, task.corner(p.keys_at(task.head)), landed);
    load_box(address_of(&own.values), p.qkv, task.corner(p.values_at(task.head)), landed);
  }
  __device__ static void take_notes(const Problem&, const Task&, Own&) {}

  const Problem& p;
  const Task& task;
  Side keys, values;
  Sums scores, dp;
  Side weights, dscores;
  Sums dk = {}, dv = {};
  /// Of the thread's columns.
  float log2_sums[kSums / 2];

  __device__ KeyGrad(const Problem& p, const Task& task, const Own& own) : p(p), task(task) {
    load_side(keys, own.keys);
    load_side(values, own.values);
  }

  /// The product adds dp to the shifts, which saves an addition for each score.
  __device__ void prepare(const Stage& stage) {
    load_for_columns(dp, stage.notes.dp_shifts);
    if constexpr (!kDropout) load_for_columns(log2_sums, stage.notes.log2_sums);
  }

  __device__ void start_scores(const Stage& stage) {
    start_dots(scores, keys, stage.queries);
    start_dots(dp, values, stage.dy, true);
  }

  /// Sets the scores of the queries that do not see a key to −∞.
  __device__ void hide(const QueryNotes& notes, int step) {
    if (step < task.own.first + p.group) {
      const int first = own_row(0) - first_column();
#pragma unroll
      for (int i = 0; i < kSums; ++i) scores[i] = column_step(i) - 8 * half_of(i) < first ? -INFINITY : scores[i];
    }
    if (p.positions != nullptr && uniform(notes.highest) > task.tile * kTileRows) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const auto first_keys = fetch<2>(&notes.first_keys[first_column() + column_step(i - i % 2)]);
        scores[i] = own_key(i) < first_keys[i % 2] ? -INFINITY : scores[i];
      }
    }
  }

  [[nodiscard]] __device__ int own_key(int i) const { return task.tile * kTileRows + own_row(half_of(i)); }

  __device__ void weigh(const Stage& stage, int step) {
    pin(scores);
    pin(dp);
    // The mask leaves no registers to load them earlier.
    if constexpr (kDropout) load_for_columns(log2_sums, stage.notes.log2_sums);
    hide(stage.notes, step);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float probability = power_of_two(fmaf(scores[i], kExponentScale, -log2_sums[i / 4 * 2 + i % 2]));
      scores[i] = probability;
      if constexpr (kDropout) {
        const int neighbours = first_column() + column_step(i - i % 2);
        const bool kept = p.keeps(fetch<2>(&stage.notes.dropout[neighbours])[i % 2], own_key(i));
        const float shift = fetch<2>(&stage.notes.dp_shifts[2 * neighbours])[i % 2];
        scores[i] = kept ? probability : 0;
        dp[i] = kept ? dp[i] : shift;
      }
      dp[i] *= probability;
    }
    pin(scores);
    pin(dp);
  }

  __device__ void round() {
    pin(dk);
    pin(dv);
    round_to_side(weights, scores);
    round_to_side(dscores, dp);
    pin(weights);
    pin(dscores);
  }

  __device__ void start_sums(const Stage& stage) {
    start_mix(dv, weights, stage.dy);
    start_mix(dk, dscores, stage.queries);
  }

  __device__ void finish(Staging& staging) {
    pin(dk);
    pin(dv);
    round_to_tile(staging[0], dk, filled<2>(kScoreScale * p.kept_scale));
    round_to_tile(staging[1], dv, filled<2>(kDropout ? p.kept_scale : 1));
    store_tiles(p.result, staging, {task.corner(p.keys_at(task.head)), task.corner(p.values_at(task.head))});
    sum_columns_of(dk, p, task, p.keys_at(task.head));
    sum_columns_of(dv, p, task, p.values_at(task.head));
  }
};

template <bool kDropout>
Launch both_passes(const Problem& p, int multiprocessors) {
  return in_order(
      {walk_launcher<QueryGrad<kDropout>>(p, multiprocessors), walk_launcher<KeyGrad<kDropout>>(p, multiprocessors)});
}

/// The scratch holds the notes, and then any partial sums.
struct Scratch {
  Scratch(const op::Attention& attention, const Instruction& call)
      : tiles(call.outputs[0].rows() / attention.length * ceil_div(attention.length, kTileRows)),
        note_bytes(tiles * attention.heads * int64_t{sizeof(QueryNotes)}),
        sums(call.outputs.size() > 1 ? call.outputs[op::AttentionGradWithSums::kSums] : Operand{}) {}

  int64_t tiles, note_bytes;
  Operand sums;
};

}  // namespace

int64_t attention_grad_scratch_bytes(const op::Attention& attention, const Instruction& call) {
  const auto [tiles, note_bytes, sums] = Scratch(attention, call);
  return note_bytes + (sums ? tiles * kWarpsPerTile * sums.bytes() : 0);
}

Launch attention_grad(const Context& context, const op::Attention& attention, const Instruction& call) {
  using Op = op::AttentionGrad;
  const auto [tiles, note_bytes, sums] = Scratch(attention, call);
  float* partial_sums = sums ? reinterpret_cast<float*>(pointer(call.scratch) + note_bytes) : nullptr;
  const Problem p = problem_of(attention, call.inputs[Op::kQkv].rows() / attention.length,
                               {.qkv = pointer<bf16>(call.inputs[Op::kQkv]),
                                .positions = pointer<int32_t>(call.inputs[Op::kPositions]),
                                .key = pointer<DropoutKey>(call.inputs[Op::kKey]),
                                .y = pointer<bf16>(call.inputs[Op::kY]),
                                .log_sums = pointer<float>(call.inputs[Op::kLogSums]),
                                .dy = pointer<bf16>(call.inputs[Op::kDy]),
                                .dqkv = pointer<bf16>(call.outputs[0]),
                                .notes = pointer<QueryNotes>(call.scratch),
                                .partial_sums = partial_sums});
  const auto passes = attention.dropout.active() ? both_passes<true> : both_passes<false>;
  const auto groups = static_cast<int>(tiles * kWarpsPerTile);
  return in_order({passes(p, context.multiprocessors),
                   sums ? finish_column_sums(partial_sums, groups, sums.elements(), {&sums, 1}) : Launch{}});
}

}  // namespace whelp::cuda::hopper
