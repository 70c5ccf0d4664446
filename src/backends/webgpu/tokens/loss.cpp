#include "backends/webgpu/elementwise/column_sums.h"

namespace whelp::webgpu {
namespace {

struct Results {
  Operand dlogits, total, losses;
};

void cross_entropy(Lowering& out, const op::CrossEntropy& loss, const Instruction& call, const Results& results) {
  using Op = op::CrossEntropyWithGrad;
  const Operand& logits = call.inputs[Op::kLogits];
  const Operand& targets = call.inputs[Op::kTargets];
  for (const Run& tokens : runs(logits.rows(), {&logits, &targets, &results.dlogits, &results.losses})) {
    Kernel& kernel = out.kernels.emplace_back(row_kernel("loss", tokens, logits.columns()));
    kernel.buffers = {{"logits", tokens.of(logits)},
                      {"targets", tokens.of(targets)},
                      {"dtotal", results.dlogits ? whole(call.inputs[Op::kDtotal]) : Slice{}},
                      {"dlogits", tokens.of(results.dlogits)},
                      {"losses", tokens.of(results.losses)}};
    kernel.constants["CAPPED"] = loss.soft_cap != 0;
    kernel.parameters.insert({{"classes", loss.classes}, {"soft_cap", loss.soft_cap}});
  }
  if (results.total) sum_columns(out, results.losses, results.total);
}

}  // namespace

void lower(Lowering& out, const op::CrossEntropy& loss, const Instruction& call) {
  using Op = op::CrossEntropy;
  cross_entropy(out, loss, call, {{}, call.outputs[Op::kTotal], call.outputs[Op::kLosses]});
}

void lower(Lowering& out, const op::CrossEntropyGrad& grad, const Instruction& call) {
  cross_entropy(out, grad.loss, call, {.dlogits = call.outputs[0]});
}

void lower(Lowering& out, const op::CrossEntropyWithGrad& fused, const Instruction& call) {
  using Op = op::CrossEntropyWithGrad;
  cross_entropy(out, fused.loss, call,
                {call.outputs[Op::kDlogits], call.outputs[Op::kTotal], call.outputs[Op::kLosses]});
}

}  // namespace whelp::webgpu
