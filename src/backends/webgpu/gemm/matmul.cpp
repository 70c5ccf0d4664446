#include "backends/webgpu/elementwise/column_sums.h"
#include "backends/webgpu/gemm/gemm.h"

namespace whelp::webgpu {
namespace {

/// Of the instruction's first two inputs, into its first output.
Gemm plain_gemm(const op::Matmul& layout, const Instruction& call) {
  const auto [m, n, k] = MatmulSizes(layout, call);
  return {.box = box_of({1, 1, m, n, k}),
          .layout = layout,
          .a = {call.inputs[0]},
          .b = {call.inputs[1]},
          .result = {call.outputs[0]},
          .is_plain = true};
}

Matrices stacked(const Operand& tensor) { return {tensor, tensor.shape[1] * tensor.shape[2]}; }

}  // namespace

void lower(Lowering& out, const op::Matmul& layout, const Instruction& call) {
  Gemm gemm = plain_gemm(layout, call);
  gemm.bias = call.inputs[op::Matmul::kBias];
  multiply(out, gemm);
}

/// A tile decodes the blocks as it fetches them.
void lower(Lowering& out, const op::QuantizedMatmul& matmul, const Instruction& call) {
  lower(out, op::Matmul{.transpose_b = !matmul.transposed}, call);
}

void lower(Lowering& out, const op::BatchedMatmul& matmul, const Instruction& call) {
  using Op = op::BatchedMatmul;
  const Operand& a = call.inputs[Op::kA];
  const Operand& result = call.outputs[0];
  const int64_t k = a.shape[matmul.layout.transpose_a ? 1 : 2];
  multiply(out, {.box = box_of({result.shape[0], 1, result.shape[1], result.shape[2], k}),
                 .layout = matmul.layout,
                 .a = stacked(a),
                 .b = stacked(call.inputs[Op::kB]),
                 .result = stacked(result),
                 .addend = call.inputs[Op::kAddend],
                 .factor = matmul.factor,
                 .addend_factor = matmul.addend_factor});
}

void lower(Lowering& out, const op::MatmulGelu& fused, const Instruction& call) {
  Gemm gemm = plain_gemm(fused.matmul, call);
  gemm.bias = call.inputs[op::Matmul::kBias];
  gemm.epilogue = "GELU";
  gemm.gelu_input = call.outputs[op::MatmulGelu::kPreactivation];
  multiply(out, gemm);
}

void lower(Lowering& out, const op::MatmulGeluGrad& fused, const Instruction& call) {
  using Op = op::MatmulGeluGrad;
  Gemm gemm = plain_gemm(fused.matmul, call);
  gemm.epilogue = "GELU_GRAD";
  gemm.gelu_input = call.inputs[Op::kX];
  multiply(out, gemm);
  if (call.outputs[Op::kSums]) sum_columns(out, call.outputs[Op::kDx], call.outputs[Op::kSums]);
}

}  // namespace whelp::webgpu
