#include <cmath>
#include <limits>
#include <span>

#include "backends/cpu/kernels.h"

// Memory bounds both. Threads share the elements of all the tensors as if they were one.

namespace whelp::cpu {
namespace {

/// Many tensors, end to end.
class Concatenation {
 public:
  void append(const Operand& tensor) { starts_.push_back(size() + tensor.elements()); }
  [[nodiscard]] int64_t size() const { return starts_.back(); }

  /// Calls visit(tensor's index, some of its elements) over a range of the whole. The pieces are short enough to be
  /// summed in f32 and to stay in cache.
  template <typename Visitor>
  void for_each_piece(Range range, Visitor visit) const {
    for (size_t index = 0; index + 1 < starts_.size(); ++index) {
      const int64_t start = starts_[index];
      const Range overlap{std::max(range.begin, start) - start, std::min(range.end, starts_[index + 1]) - start};
      overlap.for_each_piece(4096, [&](Range piece) { visit(index, piece); });
    }
  }

 private:
  std::vector<int64_t> starts_{0};
};

op::ClipVerdict judge(double squares, float max_norm) {
  if (!(squares <= std::numeric_limits<float>::max())) return {1, std::numeric_limits<float>::infinity(), 1};
  const double norm = std::sqrt(squares);
  const double factor = max_norm > 0 && norm > max_norm ? max_norm / (norm + 1e-6) : 1;
  return {static_cast<float>(factor), static_cast<float>(norm), 0};
}

std::span<const Operand> tensor_inputs(const Instruction& call, size_t index) {
  return std::span(call.inputs).subspan(op::AdamW::kFirstTensor + index * op::AdamW::kInputsPerTensor);
}

}  // namespace

Kernel prepare(const op::GradientClip& clip, const Instruction& plan, Machine machine) {
  Concatenation gradients;
  for (const Operand& gradient : plan.inputs) gradients.append(gradient);
  const Split split(machine.threads, gradients.size(), 1, kLineFloats);
  Scratch scratch;
  const Scratch::Arrays partial = scratch.reserve<double>(split.parts(), 1);

  const auto run = [=](const Instruction& call) {
    split.run([&](int part, Range own) {
      double squares = 0;
      gradients.for_each_piece(own, [&](size_t index, Range piece) {
        squares += machine.simd->sum_of_squares(data<float>(call.inputs[index]) + piece.begin, piece.size());
      });
      *partial.of<double>(call, part) = squares;
    });
    double squares = 0;
    for (int part = 0; part < split.parts(); ++part) squares += *partial.of<double>(call, part);
    *data<op::ClipVerdict>(call.outputs[0]) = judge(squares, clip.max_norm);
  };
  return {run, scratch.bytes()};
}

Kernel prepare(const op::AdamW& adamw, const Instruction& plan, Machine machine) {
  using Op = op::AdamW;
  Concatenation weights;
  for (size_t i = 0; i < adamw.weight_decay.size(); ++i) weights.append(tensor_inputs(plan, i)[Op::kWeight]);
  const Split split(machine.threads, weights.size(), 4, kLineFloats);

  return {[=](const Instruction& call) {
    const op::ClipVerdict verdict = *data<op::ClipVerdict>(call.inputs[Op::kVerdict]);
    if (verdict.found_inf != 0) return;
    const float rate = *data<float>(call.inputs[Op::kRate]);
    const int32_t count = ++*data<int32_t>(call.inputs[Op::kCount]);
    const AdamWStep common{.gradient_factor = verdict.factor,
                           .beta1 = static_cast<float>(adamw.beta1),
                           .one_minus_beta1 = static_cast<float>(1 - adamw.beta1),
                           .beta2 = static_cast<float>(adamw.beta2),
                           .one_minus_beta2 = static_cast<float>(1 - adamw.beta2),
                           .rate = static_cast<float>(rate / (1 - std::pow(adamw.beta1, count))),
                           .v_scale = static_cast<float>(1 / std::sqrt(1 - std::pow(adamw.beta2, count))),
                           .epsilon = static_cast<float>(adamw.epsilon)};

    split.run([&](int, Range own) {
      weights.for_each_piece(own, [&](size_t index, Range piece) {
        const auto tensor = tensor_inputs(call, index);
        const auto at = [&](Op::TensorInput input) { return data<float>(tensor[input]) + piece.begin; };
        AdamWStep step = common;
        step.decay = rate * adamw.weight_decay[index];
        machine.simd->adamw(step, at(Op::kGradient), at(Op::kWeight), at(Op::kM), at(Op::kV), piece.size());
        if (const Matrix copy(tensor[Op::kCopy]); copy) {
          machine.simd->bf16.narrow(at(Op::kWeight), 1, copy.element(piece.begin), piece.size());
        }
      });
    });
  }};
}

}  // namespace whelp::cpu
