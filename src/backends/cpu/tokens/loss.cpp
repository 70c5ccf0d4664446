#include <cmath>
#include <numeric>

#include "backends/cpu/runtime/kernels.h"

namespace whelp::cpu {
namespace {

constexpr int kNone = -1;

/// Where an operation has each of its outputs.
struct LossOutputs {
  int dlogits = kNone;
  int total = kNone;
  int losses = kNone;
};

/// Memory bounds it for a large vocabulary. Each logit is read from there once and has one exp, which is kept in
/// scratch until the row's sum is known.
Kernel cross_entropy(const op::CrossEntropy& loss, LossOutputs outputs, const Instruction& plan, Machine machine) {
  using Op = op::CrossEntropyWithGrad;
  const int64_t classes = loss.classes;
  const float cap = loss.soft_cap;
  const RowRoutines& f32 = machine.simd->f32;
  const RowRoutines& rows = machine.simd->rows(plan.inputs[Op::kLogits].dtype);
  const int64_t tokens = plan.inputs[Op::kLogits].rows();
  const int64_t columns = plan.inputs[Op::kLogits].columns();
  const Split split(machine.threads, tokens, 2 * columns);
  Scratch scratch;
  const Scratch::Arrays exponentials = scratch.reserve(split.parts(), classes);
  const Scratch::Arrays slopes = scratch.reserve(split.parts(), cap == 0 ? 0 : classes);

  const auto run = [=, &rows, &f32](const Instruction& call) {
    const Matrix logits(call.inputs[Op::kLogits]);
    const int32_t* targets = data<int32_t>(call.inputs[Op::kTargets]);
    const Matrix dlogits = outputs.dlogits == kNone ? Matrix(Operand{}) : Matrix(call.outputs[outputs.dlogits]);
    const float dtotal = dlogits ? *data<float>(call.inputs[Op::kDtotal]) : 0;
    float* losses = outputs.losses == kNone ? nullptr : data<float>(call.outputs[outputs.losses]);

    split.for_each([&](int part, int64_t r) {
      const int32_t target = targets[r];
      if (target < 0 || target >= classes) {
        if (losses != nullptr) losses[r] = 0;
        if (dlogits) dlogits.zero(r, 0, columns);
        return;
      }
      float* values = exponentials.of(call, part);
      float right = 0;
      if (cap == 0) {
        rows.widen(logits.at(r, target), &right, 1);
      } else {
        rows.soft_cap(logits.at(r), cap, values, slopes.of(call, part), classes);
        right = values[target];
      }
      const auto [top, sum] =
          cap == 0 ? rows.exponentiate(logits.at(r), values, classes) : f32.exponentiate(values, values, classes);
      if (losses != nullptr) losses[r] = (top - right) + std::log(sum);
      if (dlogits) {
        values[target] -= sum;
        if (cap != 0) f32.multiply_elements(values, slopes.of(call, part), values, classes);
        rows.narrow(values, dtotal / sum, dlogits.at(r), classes);
        dlogits.zero(r, classes, columns - classes);
      }
    });
    if (losses == nullptr) return;
    *data<float>(call.outputs[outputs.total]) = static_cast<float>(std::accumulate(losses, losses + tokens, 0.0));
  };
  return {run, scratch.bytes()};
}

}  // namespace

Kernel prepare(const op::CrossEntropy& loss, const Instruction& plan, Machine machine) {
  using Op = op::CrossEntropy;
  return cross_entropy(loss, {.total = Op::kTotal, .losses = Op::kLosses}, plan, machine);
}

Kernel prepare(const op::CrossEntropyGrad& grad, const Instruction& plan, Machine machine) {
  return cross_entropy(grad.loss, {.dlogits = 0}, plan, machine);
}

Kernel prepare(const op::CrossEntropyWithGrad& fused, const Instruction& plan, Machine machine) {
  using Op = op::CrossEntropyWithGrad;
  return cross_entropy(fused.loss, {Op::kDlogits, Op::kTotal, Op::kLosses}, plan, machine);
}

}  // namespace whelp::cpu
