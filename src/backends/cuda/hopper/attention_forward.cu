#include "backends/cuda/hopper/attention.h"
#include "backends/cuda/hopper/attention_queries.cuh"

// Bound by the tensor cores plus the arithmetic on the scores. At heads of 64 the two take about as long, and they
// slow each other down, so every instruction per score counts. With dropout, bound by the integer work of the mask.

namespace whelp::cuda::hopper {
namespace {

template <typename F>
struct Forward : QueryPass<F> {
  using Base = QueryPass<F>;
  using Base::p, Base::task, typename Base::Stage, typename Base::Notes, typename Base::Facts;
  static constexpr int kConsumers = F::kBoxes == 1 ? 3 : 2;
  static constexpr int kRegisters = F::kBoxes == 1 ? 160 : 232;

  using Own = Tile<F>;

  template <typename Visitor>
  __device__ static void for_each_own(const Problem& p, const Task& task, Own& own, Visitor visit) {
    visit(own, p.qkv, task.corner(task.head));
  }
  __device__ static void take_notes(const Problem& p, const Task& task, const Facts& facts, Notes& notes) {
    Base::note_masks(p, task, facts, notes);
  }

  OwnTile<F, Base::kInPlace> queries;
  Accumulators scores, powers;
  AOperand weights;
  TileAccumulators<F> y = {};
  /// Of each row: the running maximum (top) that online softmax takes from its exponents, and this thread's part of its
  /// denominator. The former starts finite, as a row may see nothing in its first steps.
  Floats<2> top = filled<2>(-1e30F), total = filled<2>(0);
  /// Whether the last step raised the tops, and what that does to y.
  bool raised;
  Floats<2> shrink;

  __device__ Forward(const Problem& p, const Task& task, const Own& own, const Notes& notes)
      : Base(p, task, notes), queries(own) {}

  __device__ void start_scores(const Stage& stage) { queries.start_dots(scores, stage.keys); }

  __device__ void raise_tops() {
    float highest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kSums; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float of_row = lanes_max<4>(fmaxf(highest[2 * half], highest[2 * half + 1]));
      const float now = fmaxf(top[half], of_row * p.exponent_scale);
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
      powers[i] = power_of_two(fmaf(scores[i], p.exponent_scale, -top[half_of(i)]));
      sums[half_of(i)] += powers[i];
    }
    return sums;
  }

  /// A top need not be its row's highest exponent, as long as the weights stay within their type's range. So the
  /// first step's is kept until a total grows large, and only then is a step done again with new ones.
  __device__ void weigh(const Stage&, int step) {
    constexpr float kLarge = std::is_same_v<typename F::Element, bf16> ? 0x1p24F : 0x1p15F;
    pin(scores);
    Base::mask_scores(scores, step);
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
    if constexpr (F::kDropout) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) powers[i] = Base::keeps(step, i) ? powers[i] : 0;
    }
    pin(powers);
  }

  __device__ void round() {
    pin(y);
    round_to_operand<F>(weights, powers);
    if (raised) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < F::kBoxes * kSums; ++i) y[i] *= shrink[half_of(i)];
    }
    pin(y);
    pin(weights);
  }

  __device__ void start_sums(const Stage& stage) { start_mix(y, weights, stage.values); }

  __device__ void finish() {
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
    store_result<F>(p, task, task.head, y, factors);
  }
};

}  // namespace

bool takes_attention(const Context& context, const op::Attention& attention, const Instruction& call) {
  const DType dtype = call.inputs[op::Attention::kQkv].dtype;
  const int64_t head_size = HeadSizes(attention, call).head_size;
  return context.is_hopper && size_of(dtype) == 2 && head_size % 8 == 0 && head_size <= 4 * kBoxColumns &&
         (!attention.dropout.active() || (dtype == DType::bf16 && head_size <= kBoxColumns));
}

int64_t attention_scratch_bytes(const op::Attention& attention, const Instruction& call) {
  return schedule_bytes(attention, call);
}

Launch attention(const Context& context, const op::Attention& attention, const Instruction& call) {
  const Problem p = problem_of(attention, call, call.outputs[op::Attention::kY], call.outputs[op::Attention::kLogSums]);
  return with_format(attention, call,
                     [&]<typename F>() { return walk_launcher<Forward<F>>(p, context.multiprocessors); });
}

}  // namespace whelp::cuda::hopper
