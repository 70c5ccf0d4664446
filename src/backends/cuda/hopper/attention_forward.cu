#include "backends/cuda/hopper/attention.h"
#include "backends/cuda/hopper/attention_queries.cuh"

// Bound by the matrix units plus the arithmetic on the scores. At heads of 64 the two take about as long, and they
// slow each other down, so every instruction per score counts. With dropout, bound by the integer work of the mask.

namespace whelp::cuda::hopper {
namespace {

template <bool kDropout>
struct Forward : QueryPass<kDropout, 3> {
  using Base = QueryPass<kDropout, 3>;
  using Base::p, Base::task, typename Base::Stage;
  static constexpr int kRegisters = 160;
  static constexpr bool kLastFirst = false;

  struct Own {
    Tile queries;
    QueryNotes notes;
  };

  __device__ static void load_own(const Problem& p, const Task& task, Own& own, Barrier landed) {
    landed.arrive_expecting(sizeof(Tile));
    load_box(address_of(&own.queries), p.qkv, task.corner(task.head), landed);
  }
  __device__ static void take_notes(const Problem& p, const Task& task, Own& own) {
    Base::note_masks(p, task, own.notes);
  }

  Side queries;
  Sums scores, powers;
  Side weights;
  Sums y = {};
  /// Of each row: what is taken from its exponents, and this thread's part of its denominator. The former starts
  /// finite, as a row may see nothing in its first steps.
  Floats<2> top = filled<2>(-1e30F), total = filled<2>(0);
  /// Whether the last step raised the tops, and what that does to y.
  bool raised;
  Floats<2> shrink;

  __device__ Forward(const Problem& p, const Task& task, const Own& own) : Base(p, task, own.notes) {
    load_side(queries, own.queries);
  }

  __device__ void start_scores(const Stage& stage) { start_dots(scores, queries, stage.keys); }

  __device__ void raise_tops() {
    float highest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kSums; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float of_row = lanes_max<4>(fmaxf(highest[2 * half], highest[2 * half + 1]));
      const float now = fmaxf(top[half], of_row * kExponentScale);
      shrink[half] = power_of_two(top[half] - now);
      top[half] = now;
      total[half] *= shrink[half];
    }
  }

  /// Returns the totals with the powers added.
  __device__ Floats<2> exponentiate() {
    Floats<2> sums = total;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      powers[i] = power_of_two(fmaf(scores[i], kExponentScale, -top[half_of(i)]));
      sums[half_of(i)] += powers[i];
    }
    return sums;
  }

  /// A top need not be its row's highest exponent, as bf16 has the range of f32. So the first step's is kept until a
  /// total grows large, and only then is a step done again with new ones.
  __device__ void weigh(const Stage&, int step) {
    constexpr float kLarge = 0x1p24F;
    pin(scores);
    Base::hide(scores, step);
    Floats<2> sums;
    raised = step == task.own.first;
    if (!raised) {
      sums = exponentiate();
      raised = __any_sync(kAllLanes, sums[0] + sums[1] > kLarge) != 0;
    }
    if (raised) [[unlikely]] {
      raise_tops();
      sums = exponentiate();
    }
    total = sums;
    if constexpr (kDropout) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) powers[i] = Base::keeps(step, i) ? powers[i] : 0;
    }
    pin(powers);
  }

  __device__ void round() {
    pin(y);
    round_to_side(weights, powers);
    if (raised) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kSums; ++i) y[i] *= shrink[half_of(i)];
    }
    pin(y);
    pin(weights);
  }

  __device__ void start_sums(const Stage& stage) { start_mix(y, weights, stage.values); }

  __device__ void finish(Tile (&staging)[1]) {
    pin(y);
    Floats<2> factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = lanes_sum<4>(total[half]);
      factors[half] = __fdividef(p.kept_scale, sum);
      const int t = task.tile * kTileRows + own_row(half);
      if (first_column() == 0 && t < p.length)
        p.log_sum(task.sequence, task.head, t) = (top[half] + __log2f(sum)) * (1 / kLog2E);
    }
    round_to_tile(staging[0], y, factors);
    store_tiles(p.result, staging, {task.corner(task.head)});
  }
};

}  // namespace

bool takes_attention(const Context& context, const op::Attention& attention, const Instruction& call) {
  return context.is_hopper && call.inputs[op::Attention::kQkv].dtype == DType::bf16 &&
         HeadSizes(attention, call).head_size == kHeadSize;
}

Launch attention(const Context& context, const op::Attention& attention, const Instruction& call) {
  using Op = op::Attention;
  const Problem p = problem_of(attention, call.inputs[Op::kQkv].rows() / attention.length,
                               {.qkv = pointer<bf16>(call.inputs[Op::kQkv]),
                                .positions = pointer<int32_t>(call.inputs[Op::kPositions]),
                                .key = pointer<DropoutKey>(call.inputs[Op::kKey]),
                                .y = pointer<bf16>(call.outputs[Op::kY]),
                                .log_sums = pointer<float>(call.outputs[Op::kLogSums])});
  return attention.dropout.active() ? walk_launcher<Forward<true>>(p, context.multiprocessors)
                                    : walk_launcher<Forward<false>>(p, context.multiprocessors);
}

}  // namespace whelp::cuda::hopper
