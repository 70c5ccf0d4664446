#include "backends/reference/kernels.h"
#include "backends/reference/softmax.h"

namespace whelp::reference {
namespace {

/// Calls visit(row, target, the row's logits) for each row that is scored.
template <typename Visitor>
void for_each_scored(const Instruction& call, int64_t classes, Visitor visit) {
  const Array logits = load(call.inputs[op::CrossEntropy::kLogits]);
  const Array targets = load(call.inputs[op::CrossEntropy::kTargets]);
  for (int64_t r = 0; r < logits.rows; ++r) {
    const auto target = static_cast<int64_t>(targets[r]);
    const auto first = logits.values.begin() + r * logits.columns;
    if (target >= 0 && target < classes) visit(r, target, std::vector(first, first + classes));
  }
}

}  // namespace

void run(const op::CrossEntropy& loss, const Instruction& call) {
  Array total(call.outputs[op::CrossEntropy::kTotal]);
  Array losses(call.outputs[op::CrossEntropy::kLosses]);
  for_each_scored(call, loss.classes, [&](int64_t r, int64_t target, std::vector<double> logits) {
    const double right = logits[target];
    losses[r] = softmax(logits) - right;
    total[0] += losses[r];
  });
  store(total, call.outputs[op::CrossEntropy::kTotal]);
  store(losses, call.outputs[op::CrossEntropy::kLosses]);
}

void run(const op::CrossEntropyGrad& loss, const Instruction& call) {
  const double dtotal = load(call.inputs[op::CrossEntropyGrad::kDtotal])[0];
  Array dlogits(call.outputs[0]);
  for_each_scored(call, loss.classes, [&](int64_t r, int64_t target, std::vector<double> p) {
    softmax(p);
    for (int64_t c = 0; c < loss.classes; ++c) dlogits(r, c) = dtotal * (p[c] - (c == target ? 1 : 0));
  });
  store(dlogits, call.outputs[0]);
}

}  // namespace whelp::reference
