#include "backends/webgpu/elementwise/column_sums.h"

namespace whelp::webgpu {

void lower(Lowering& out, const op::ResidualNorm& fused, const Instruction& call) {
  using Op = op::ResidualNorm;
  const Operand& x = call.inputs[Op::kBranch];
  const Operand& residual = call.inputs[Op::kResidual];
  const Operand& sum = call.outputs[Op::kSum];
  const Operand& y = call.outputs[Op::kY];
  const Operand& statistics = call.outputs[Op::kStatistics];
  for (const Run& tokens : runs(x.rows(), {&x, &residual, &sum, &y, &statistics})) {
    Kernel& kernel = out.kernels.emplace_back(row_kernel("norm", tokens, x.columns()));
    kernel.buffers = {{"x", tokens.of(x)},
                      {"residual", tokens.of(residual)},
                      {"weight", whole(call.inputs[Op::kWeight])},
                      {"bias", whole(call.inputs[Op::kBias])},
                      {"sum", tokens.of(sum)},
                      {"y", tokens.of(y)},
                      {"statistics", tokens.of(statistics)}};
    kernel.parameters["epsilon"] = fused.norm.epsilon;
    kernel.parameters["centered"] = fused.norm.centered;
    add_dropout(kernel, fused.dropout, call.inputs[Op::kKey], tokens);
  }
}

void lower(Lowering& out, const op::LayerNorm& norm, const Instruction& call) {
  lower(out, op::ResidualNorm{norm}, as_residual_norm(call));
}

void lower(Lowering& out, const op::LayerNormGrad& grad, const Instruction& call) {
  using Op = op::LayerNormGrad;
  const Operand& dy = call.inputs[Op::kDy];
  const Operand& x = call.inputs[Op::kX];
  const Operand& statistics = call.inputs[Op::kStatistics];
  const Operand& dx = call.outputs[Op::kDx];
  for (const Run& tokens : runs(x.rows(), {&dy, &x, &statistics, &dx})) {
    Kernel& kernel = out.kernels.emplace_back(row_kernel("norm_grad", tokens, x.columns()));
    kernel.constants["ACCUMULATE"] = dx.accumulate;
    kernel.parameters["centered"] = grad.centered;
    kernel.buffers = {{"dy", tokens.of(dy)},
                      {"x", tokens.of(x)},
                      {"weight", whole(call.inputs[Op::kWeight])},
                      {"statistics", tokens.of(statistics)},
                      {"dx", tokens.of(dx)}};
  }
  if (call.outputs[Op::kDweight]) sum_columns(out, dy, call.outputs[Op::kDweight], {x, statistics});
  if (call.outputs[Op::kDbias]) sum_columns(out, dy, call.outputs[Op::kDbias]);
}

}  // namespace whelp::webgpu
