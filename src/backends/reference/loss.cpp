#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/softmax.h"

namespace whelp::reference {
namespace {

/// Calls visit(row, target, the row's logits under the soft cap) for each row that has a label.
template <typename Visitor>
void for_each_labelled(const Instruction& call, const op::CrossEntropy& loss, Visitor visit) {
  Array logits = load(call.inputs[op::CrossEntropy::kLogits]);
  if (loss.soft_cap != 0) {
    for (double& logit : logits.values) logit = loss.soft_cap * std::tanh(logit / loss.soft_cap);
  }
  const Array targets = load(call.inputs[op::CrossEntropy::kTargets]);
  for (int64_t r = 0; r < logits.rows; ++r) {
    const auto target = static_cast<int64_t>(targets[r]);
    const auto first = logits.values.begin() + r * logits.columns;
    if (target >= 0 && target < loss.classes) visit(r, target, std::vector(first, first + loss.classes));
  }
}

}  // namespace

void run(const op::CrossEntropy& loss, const Instruction& call) {
  Array total(call.outputs[op::CrossEntropy::kTotal]);
  Array losses(call.outputs[op::CrossEntropy::kLosses]);
  for_each_labelled(call, loss, [&](int64_t r, int64_t target, std::vector<double> logits) {
    const double right = logits[target];
    losses[r] = softmax(logits) - right;
    total[0] += losses[r];
  });
  store(total, call.outputs[op::CrossEntropy::kTotal]);
  store(losses, call.outputs[op::CrossEntropy::kLosses]);
}

void run(const op::CrossEntropyGrad& grad, const Instruction& call) {
  const double dtotal = load(call.inputs[op::CrossEntropyGrad::kDtotal])[0];
  const double cap = grad.loss.soft_cap;
  Array dlogits(call.outputs[0]);
  for_each_labelled(call, grad.loss, [&](int64_t r, int64_t target, const std::vector<double>& logits) {
    std::vector<double> p = logits;
    softmax(p);
    for (int64_t c = 0; c < grad.loss.classes; ++c) {
      const double slope = cap == 0 ? 1 : 1 - std::pow(logits[c] / cap, 2);
      dlogits(r, c) = dtotal * (p[c] - (c == target ? 1 : 0)) * slope;
    }
  });
  store(dlogits, call.outputs[0]);
}

}  // namespace whelp::reference
