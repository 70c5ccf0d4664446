#pragma once

#include "backends/cuda/runtime/spans.cuh"
#include "graph/memory_planner.h"

// One pass of an optimizer over all its tensors. Bound by memory, so a rule says which fields it reads and writes, and
// nothing else moves.

namespace whelp::cuda {

/// What is the same for every element in a step.
struct Step {
  bool skip, is_first;
  float factor, lr;
  /// 1 / (1 − β₁ᵗ) and 1 / √(1 − β₂ᵗ)
  float correction1, root_correction2;
};

enum Field : uint8_t { kWeight = 1, kGradient = 2, kM = 4, kV = 8, kDirection = 16 };

/// What a rule works on. The gradient has been unscaled and clipped.
struct Element {
  float weight, gradient, m, v, direction;
  float decay;
  /// A group is a tensor, or one of Muon's matrices. A measuring pass adds to `squares`, and the next one gets what
  /// its rule's `scale_from` made of the group's sums.
  float2 squares;
  float group_scale;
};

template <typename Rule>
concept Measures = requires(Rule rule) { rule.scale_from(double2{}); };

struct UpdateSpan {
  float* weight;
  const float* gradient;
  float* m;
  float* v;
  void* copy;
  void* direction;
  Extent extent;
  float decay;
  int group;
};

/// The spans of a group.
struct Group {
  int first, end;
};

struct PassArguments {
  Step* step;
  float2* span_squares;
  float* group_scales;
  bool copy_is_f16;
};

/// `Direction` is the type in which directions are stored.
template <typename Rule, typename Direction>
__global__ void update_kernel(const UpdateSpan* spans, const Rule rule, const PassArguments p) {
  const Step step = *p.step;
  const UpdateSpan span = spans[blockIdx.x];
  auto* directions = static_cast<Direction*>(span.direction);
  if (step.skip) {
    if constexpr ((Rule::kWrites & kDirection) != 0) {
      for (int at = threadIdx.x; at < span.extent.count; at += kSpanThreads) directions[at] = 0.F;
    }
    return;
  }

  Element e{.decay = span.decay, .group_scale = Rule::kUsesGroupScale ? p.group_scales[span.group] : 1};
  for_each_element(span.extent, [&](auto length, int at) {
    constexpr int kLength = decltype(length)::value;
    const auto read = [&](Field field, const auto* source) {
      return (Rule::kReads & field) != 0 ? load<kLength>(source + at) : filled<kLength>(0);
    };
    const Floats<kLength> gradient = read(kGradient, span.gradient);
    Floats<kLength> weight = read(kWeight, span.weight);
    Floats<kLength> m = read(kM, span.m);
    Floats<kLength> v = read(kV, span.v);
    Floats<kLength> direction = read(kDirection, directions);
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      e = {weight[i], step.factor * gradient[i], m[i], v[i], direction[i], e.decay, e.squares, e.group_scale};
      rule.apply(e, step);
      weight[i] = e.weight;
      m[i] = e.m;
      v[i] = e.v;
      direction[i] = e.direction;
    }
    if constexpr ((Rule::kWrites & kM) != 0) store(span.m + at, m);
    if constexpr ((Rule::kWrites & kV) != 0) store(span.v + at, v);
    if constexpr ((Rule::kWrites & kDirection) != 0) store(directions + at, direction);
    if constexpr ((Rule::kWrites & kWeight) != 0) {
      store(span.weight + at, weight);
      if (span.copy == nullptr) return;
      p.copy_is_f16 ? store(static_cast<f16*>(span.copy) + at, weight)
                    : store(static_cast<bf16*>(span.copy) + at, weight);
    }
  });
  if constexpr (Measures<Rule>) {
    const float first = block_sum(e.squares.x);
    __syncthreads();
    const float second = block_sum(e.squares.y);
    if (threadIdx.x == 0) p.span_squares[blockIdx.x] = {first, second};
  }
}

/// Bound by latency: a block for each group.
template <typename Rule>
__global__ void group_scale_kernel(const Group* groups, const Rule rule, const PassArguments p) {
  if (p.step->skip) return;
  double2 squares{};
  for (int i = groups[blockIdx.x].first + threadIdx.x; i < groups[blockIdx.x].end; i += blockDim.x) {
    squares = {squares.x + p.span_squares[i].x, squares.y + p.span_squares[i].y};
  }
  squares.x = block_sum(squares.x);
  __syncthreads();
  squares.y = block_sum(squares.y);
  if (threadIdx.x == 0) p.group_scales[blockIdx.x] = rule.scale_from(squares);
}

/// An optimizer's instruction, cut into spans.
class UpdatePasses {
 public:
  UpdatePasses(const op::Update& update, const Instruction& call);

  [[nodiscard]] int64_t scratch_bytes() const { return scales_offset() + std::ssize(groups_) * size_of(DType::f32); }

  /// The start of the step, with these decay rates for the bias corrections, and then a pass for each rule.
  template <typename Direction = float, typename... Rules>
  Launch run(const Context& context, double beta1, double beta2, Rules... rules) const {
    return in_order({begin_step(beta1, beta2), pass<Direction>(context, rules)...});
  }

 private:
  [[nodiscard]] int64_t scales_offset() const {
    return kTensorAlignment + std::ssize(spans_) * int64_t{sizeof(float2)};
  }
  [[nodiscard]] PassArguments arguments() const;
  [[nodiscard]] Launch begin_step(double beta1, double beta2) const;

  template <typename Direction, typename Rule>
  Launch pass(const Context& context, Rule rule) const {
    Launch launch = over_table(context, update_kernel<Rule, Direction>, kSpanThreads, spans_, rule, arguments());
    if constexpr (Measures<Rule>) {
      launch =
          in_order({launch, over_table(context, group_scale_kernel<Rule>, kSpanThreads, groups_, rule, arguments())});
    }
    return launch;
  }

  const Instruction& call_;
  float lr_factor_;
  bool copy_is_f16_ = false;
  std::vector<UpdateSpan> spans_;
  std::vector<Group> groups_;
};

}  // namespace whelp::cuda
