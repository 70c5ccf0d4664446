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
Kernel cross_entropy(int64_t classes, LossOutputs outputs, const Instruction& plan, Machine machine) {
  using Op = op::CrossEntropyWithGrad;
  const RowRoutines& rows = machine.simd->rows(plan.inputs[Op::kLogits].dtype);
  const int64_t tokens = plan.inputs[Op::kLogits].rows();
  const int64_t columns = plan.inputs[Op::kLogits].columns();
  const Split split(machine.threads, tokens, 2 * columns);
  Scratch scratch;
  const Scratch::Arrays exponentials = scratch.reserve(split.parts(), classes);

  const auto run = [=, &rows](const Instruction& call) {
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
      const auto [top, sum] = rows.exponentiate(logits.at(r), values, classes);
      if (losses != nullptr) {
        float right = 0;
        rows.widen(logits.at(r, target), &right, 1);
        losses[r] = (top - right) + std::log(sum);
      }
      if (dlogits) {
        values[target] -= sum;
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
  return cross_entropy(loss.classes, {.total = Op::kTotal, .losses = Op::kLosses}, plan, machine);
}

Kernel prepare(const op::CrossEntropyGrad& loss, const Instruction& plan, Machine machine) {
  return cross_entropy(loss.classes, {.dlogits = 0}, plan, machine);
}

Kernel prepare(const op::CrossEntropyWithGrad& loss, const Instruction& plan, Machine machine) {
  using Op = op::CrossEntropyWithGrad;
  return cross_entropy(loss.classes, {Op::kDlogits, Op::kTotal, Op::kLosses}, plan, machine);
}

}  // namespace whelp::cpu
