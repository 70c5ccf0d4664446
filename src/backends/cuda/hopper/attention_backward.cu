#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/hopper/attention.h"
#include "backends/cuda/hopper/attention_queries.cuh"
#include "backends/cuda/hopper/warp_sums.cuh"

// Bound by the tensor cores, or with dropout by the integer work of the mask. One pass owns queries and one owns keys.
// That takes seven matmuls where five would do, but every gradient is summed in registers and written once: there
// are no atomics, no f32 sums in memory, and no passes to clear and to round them.
//
// A score's gradient is p · (dp where kept + the query's shift). The scales of scores and of dropout come at the end.

namespace whelp::cuda::hopper {
namespace {

constexpr int kWarpsPerTile = kTileRows / kWarpRows;

/// Of a finished gradient, whose rows past the end are zeros. `head` counts among those of qkv.
template <typename F>
__device__ void sum_columns_of(const TileAccumulators<F>& gradient, const Problem& p, const Task& task, int head) {
  if (p.partial_sums == nullptr) return;
  WarpSums<F::kBoxes * kBoxColumns / 8> totals;
#pragma unroll
  for (int i = 0; i < F::kBoxes * kSums; i += 2) totals.add(i / 4, {gradient[i], gradient[i + 1]});
  const int64_t group =
      (int64_t{task.sequence} * p.tiles + task.tile) * kWarpsPerTile + first_row_of_warp() / kWarpRows;
  totals.store(p.partial_sums + (group * p.result_heads + head) * p.head_size, p.head_size);
}

/// Scales a finished gradient and stores it.
template <typename F>
__device__ void finish_gradient(TileAccumulators<F>& gradient, const Problem& p, const Task& task, int head,
                                float scale) {
  pin(gradient);
  store_result<F>(p, task, head, gradient, filled<2>(scale));
  sum_columns_of<F>(gradient, p, task, head);
}

/// Gives dq, and the notes for KeyGrad.
template <typename F>
struct QueryGrad : QueryPass<F> {
  using Base = QueryPass<F>;
  using Base::p, Base::task, typename Base::Stage, typename Base::Notes, typename Base::Facts;
  static constexpr int kConsumers = F::kBoxes > 2 ? 1 : 2;
  static constexpr int kRegisters = F::kBoxes == 1 ? 232 : 240;

  struct Own {
    Tile<F> queries, dy, y;
  };

  template <typename Visitor>
  __device__ static void for_each_own(const Problem& p, const Task& task, Own& own, Visitor visit) {
    visit(own.queries, p.qkv, task.corner(task.head));
    visit(own.dy, p.dy, task.corner(task.head));
    visit(own.y, p.y, task.corner(task.head));
  }

  __device__ static Facts look_up(const Problem& p, const Task& task) {
    Facts facts = Base::look_up(p, task);
#pragma unroll
    for (int i = 0; i < kTileRows / kWarp; ++i) {
      const int t = task.tile * kTileRows + i * kWarp + lane();
      if (t < p.length) facts.log_sums[i] = __ldg(&p.log_sum(task.sequence, task.head, t));
    }
    return facts;
  }

  __device__ static void take_notes(const Problem& p, const Task& task, const Facts& facts, Notes& notes) {
#pragma unroll
    for (int i = 0; i < kTileRows / kWarp; ++i) notes.log2_sums[i * kWarp + lane()] = facts.log_sums[i] * kLog2E;
    Base::note_masks(p, task, facts, notes, p.notes_of(task.sequence, task.head, task.tile));
  }

  OwnTile<F, Base::kInPlace> queries, dy;
  Accumulators scores, dp;
  AOperand dscores;
  TileAccumulators<F> dq = {};
  Floats<2> log2_sums, dp_shifts;

  __device__ QueryGrad(const Problem& p, const Task& task, const Own& own, const Notes& notes)
      : Base(p, task, notes), queries(own.queries), dy(own.dy) {
    const Floats<2> dots = row_dots(own.dy, own.y);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      log2_sums[half] = notes.log2_sums[own_row(half)];
      dp_shifts[half] = lanes_sum<4>(dots[half]) * (p.mask.site.rate - 1);
      if (first_column() > 0) continue;
      p.notes_of(task.sequence, task.head, task.tile).note_softmax(own_row(half), log2_sums[half], dp_shifts[half]);
    }
  }

  __device__ void start_scores(const Stage& stage) {
    queries.start_dots(scores, stage.keys);
    dy.start_dots(dp, stage.values);
  }

  __device__ void weigh(const Stage&, int step) {
    pin(scores);
    pin(dp);
    Base::mask_scores(scores, step);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float probability = power_of_two(fmaf(scores[i], p.exponent_scale, -log2_sums[half_of(i)]));
      const float shift = dp_shifts[half_of(i)];
      scores[i] = probability * (!F::kDropout || Base::keeps(step, i) ? dp[i] + shift : shift);
    }
    pin(scores);
  }

  __device__ void round() {
    pin(dq);
    round_to_operand<F>(dscores, scores);
    pin(dscores);
  }

  __device__ void start_sums(const Stage& stage) { start_mix(dq, dscores, stage.keys); }

  __device__ void finish() { finish_gradient<F>(dq, p, task, task.head, p.score_scale * p.kept_scale); }
};

/// Gives dk, dv or both. Its scores are transposed: a row is a key. Queries past the end are all zeros, and add
/// nothing.
template <typename F, bool kGivesDk = true, bool kGivesDv = true>
struct KeyGrad {
  using Owners = ByKeys;
  static constexpr int kConsumers = F::kBoxes > 2 ? 1 : 2;
  static constexpr int kRegisters = F::kDropout ? 232 : 240;
  /// What QueryGrad read last is still in the L2 cache.
  static constexpr bool kLastFirst = true;
  static constexpr bool kInPlace = F::kBoxes > 1;

  struct Own {
    Tile<F> keys, values;
  };
  struct Facts {};
  struct Notes {};
  struct Stage {
    Tile<F> queries, dy;
    QueryNotes notes;
  };

  __device__ static void load_stage(const Problem& p, const Item& item, int step, Stage& stage, Barrier landed) {
    const int tile = Owners::tile_of_step(p, step);
    const Corner corner{0, tile * kTileRows, item.kv_head * p.group + step % p.group, item.sequence};
    const uint32_t note_bytes = F::kDropout     ? sizeof(QueryNotes)
                                : p.is_ragged() ? offsetof(QueryNotes, dropout)
                                                : offsetof(QueryNotes, highest);
    landed.arrive_expecting(2 * sizeof(Tile<F>) + note_bytes);
    load_tile(stage.queries, p.qkv, corner, landed);
    load_tile(stage.dy, p.dy, corner, landed);
    load_bytes(address_of(&stage.notes), &p.notes_of(item.sequence, corner.head, tile), note_bytes, landed);
  }

  template <typename Visitor>
  __device__ static void for_each_own(const Problem& p, const Task& task, Own& own, Visitor visit) {
    visit(own.keys, p.qkv, task.corner(p.keys_at(task.head)));
    visit(own.values, p.qkv, task.corner(p.values_at(task.head)));
  }
  __device__ static Facts look_up(const Problem&, const Task&) { return {}; }
  __device__ static void take_notes(const Problem&, const Task&, const Facts&, Notes&) {}

  const Problem& p;
  const Task& task;
  OwnTile<F, kInPlace> keys, values;
  Accumulators scores, dp;
  AOperand weights, dscores;
  TileAccumulators<F> dk = {}, dv = {};
  /// Of the thread's columns.
  float log2_sums[kSums / 2];
  int highest_first_key;

  __device__ KeyGrad(const Problem& p, const Task& task, const Own& own, const Notes&)
      : p(p), task(task), keys(own.keys), values(own.values) {}

  /// The MMA adds dp to the shifts, which saves an addition for each score.
  __device__ void prepare(const Stage& stage) {
    if constexpr (kGivesDk) load_for_columns(dp, stage.notes.dp_shifts);
    if constexpr (!F::kDropout) load_for_columns(log2_sums, stage.notes.log2_sums);
    highest_first_key = p.is_ragged() ? stage.notes.highest : 0;
  }

  __device__ void start_scores(const Stage& stage) {
    keys.start_dots(scores, stage.queries);
    if constexpr (kGivesDk) values.start_dots(dp, stage.dy, true);
  }

  /// Sets the scores of the queries that do not see a key to −∞.
  __device__ void mask_scores(const QueryNotes& notes, int step) {
    if (step >= task.own.end - p.group) {
      const int first = own_row(0) - first_column();
#pragma unroll
      for (int i = 0; i < kSums; ++i) scores[i] = column_step(i) - 8 * half_of(i) < first ? -INFINITY : scores[i];
    }
    if (uniform(highest_first_key) > task.tile * kTileRows) {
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
    if constexpr (kGivesDk) pin(dp);
    // The mask leaves no registers to load them earlier.
    if constexpr (F::kDropout) load_for_columns(log2_sums, stage.notes.log2_sums);
    mask_scores(stage.notes, step);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float probability = power_of_two(fmaf(scores[i], p.exponent_scale, -log2_sums[i / 4 * 2 + i % 2]));
      scores[i] = probability;
      if constexpr (F::kDropout) {
        const int neighbours = first_column() + column_step(i - i % 2);
        const bool kept = p.keeps(fetch<2>(&stage.notes.dropout[neighbours])[i % 2], own_key(i));
        const float shift = fetch<2>(&stage.notes.dp_shifts[2 * neighbours])[i % 2];
        scores[i] = kept ? probability : 0;
        dp[i] = kept ? dp[i] : shift;
      }
      if constexpr (kGivesDk) dp[i] *= probability;
    }
    if constexpr (kGivesDv) pin(scores);
    if constexpr (kGivesDk) pin(dp);
  }

  __device__ void round() {
    if constexpr (kGivesDv) {
      pin(dv);
      round_to_operand<F>(weights, scores);
      pin(weights);
    }
    if constexpr (kGivesDk) {
      pin(dk);
      round_to_operand<F>(dscores, dp);
      pin(dscores);
    }
  }

  __device__ void start_sums(const Stage& stage) {
    if constexpr (kGivesDv) start_mix(dv, weights, stage.dy);
    if constexpr (kGivesDk) start_mix(dk, dscores, stage.queries);
  }

  __device__ void finish() {
    if constexpr (kGivesDk) finish_gradient<F>(dk, p, task, p.keys_at(task.head), p.score_scale * p.kept_scale);
    if constexpr (kGivesDv) finish_gradient<F>(dv, p, task, p.values_at(task.head), F::kDropout ? p.kept_scale : 1);
  }
};

/// With heads of 256, dk and dv together would take more registers than there are.
template <typename F>
Launch key_passes(const Problem& p, int multiprocessors) {
  if constexpr (F::kBoxes > 2) {
    return in_order({walk_launcher<KeyGrad<F, true, false>>(p, multiprocessors),
                     walk_launcher<KeyGrad<F, false, true>>(p, multiprocessors)});
  } else {
    return walk_launcher<KeyGrad<F>>(p, multiprocessors);
  }
}

/// The scratch holds any schedule, the notes, and then any partial sums.
struct Scratch {
  Scratch(const op::Attention& attention, const Instruction& call)
      : groups(count_tiles(attention, call) * kWarpsPerTile),
        notes_start(schedule_bytes(attention, call)),
        sums_start(notes_start + count_tiles(attention, call) * attention.heads * int64_t{sizeof(QueryNotes)}),
        sums(call.outputs.size() > 1 ? call.outputs[op::AttentionGradWithSums::kSums] : Operand{}) {}

  int64_t groups, notes_start, sums_start;
  Operand sums;
};

}  // namespace

int64_t attention_grad_scratch_bytes(const op::Attention& attention, const Instruction& call) {
  const auto [groups, notes_start, sums_start, sums] = Scratch(attention, call);
  return sums_start + (sums ? groups * sums.bytes() : 0);
}

Launch attention_grad(const Context& context, const op::Attention& attention, const Instruction& call) {
  using Op = op::AttentionGrad;
  const auto [groups, notes_start, sums_start, sums] = Scratch(attention, call);
  Problem p = problem_of(attention, call, call.inputs[Op::kY], call.inputs[Op::kLogSums], call.inputs[Op::kDy]);
  p.notes = reinterpret_cast<QueryNotes*>(pointer(call.scratch) + notes_start);
  p.partial_sums = sums ? reinterpret_cast<float*>(pointer(call.scratch) + sums_start) : nullptr;
  const Launch passes = with_format(attention, call, [&]<typename F>() {
    return in_order(
        {walk_launcher<QueryGrad<F>>(p, context.multiprocessors), key_passes<F>(p, context.multiprocessors)});
  });
  return in_order(
      {passes,
       sums ? finish_column_sums(p.partial_sums, static_cast<int>(groups), sums.elements(), {&sums, 1}) : Launch{}});
}

}  // namespace whelp::cuda::hopper
