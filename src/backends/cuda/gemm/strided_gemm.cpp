#include "backends/cuda/gemm/strided_gemm.h"

#include <fmt/ranges.h>

#include "backends/cuda/gemm/cublas.h"
#include "backends/cuda/gemm/tuning.h"

// cuBLASLt batches along one stride. That goes to the grid's longer axis, and the other is a row of launches.

namespace whelp::cuda {

Launch compile(Context& context, const StridedGemm& gemm, Address workspace) {
  const int batched = gemm.grid[1] > gemm.grid[0] ? 1 : 0;
  const int repeated = 1 - batched;
  const auto matrices = [&](const StridedGemm::View& side, const Operand& tensor) {
    Matrices view(tensor);
    view.count = gemm.grid[batched];
    view.height = side.rows;
    view.width = side.columns;
    view.row_stride = side.row_stride;
    view.batch_stride = side.grid_strides[batched];
    view.repeat_stride = side.grid_strides[repeated];
    view.offset = side.offset;
    return view;
  };

  std::string problem = fmt::format("{}, {} products {}{}", Cublas::version(), fmt::join(gemm.grid, " x "),
                                    gemm.layout.transpose_a ? 't' : 'n', gemm.layout.transpose_b ? 't' : 'n');
  for (const auto* side : {&gemm.a, &gemm.b, &gemm.result}) {
    problem += fmt::format(" {}{}[{}, {}] by {}, {}", side->tensor.accumulate ? "+" : "", side->tensor.dtype,
                           side->rows, side->columns, side->row_stride, fmt::join(side->grid_strides, ", "));
    if (side->offset != 0) problem += fmt::format(" from {}", side->offset);
  }
  const Instruction call{.inputs = {gemm.a.tensor, gemm.b.tensor}, .outputs = {gemm.result.tensor}};
  return pick_fastest(context, problem, call, [&](const Instruction& trial) {
    return gemm_candidates(context, {.layout = gemm.layout,
                                     .a = matrices(gemm.a, trial.inputs[0]),
                                     .b = matrices(gemm.b, trial.inputs[1]),
                                     .result = matrices(gemm.result, trial.outputs[0]),
                                     .repeats = gemm.grid[repeated],
                                     .factor = gemm.factor,
                                     .workspace = workspace});
  });
}

int64_t scratch_bytes(Context&, const op::HeadMatmul&, const Instruction&) { return Cublas::kWorkspaceBytes; }

Launch compile(Context& context, const op::HeadMatmul& matmul, const Instruction& call) {
  using View = StridedGemm::View;
  const int64_t heads = matmul.heads;
  const auto neurons = [&](const Operand& x) {
    return View{x, x.rows(), x.columns() / heads, x.columns(), {x.columns() / heads}};
  };
  const auto vectors = [&](const Operand& x) {
    return View{x, x.rows() / heads, x.columns(), heads * x.columns(), {x.columns()}};
  };
  const auto matrix = [&](const Operand& x) {
    return View{x, x.rows() / heads, x.columns(), x.columns(), {x.elements() / heads}};
  };
  const auto run = [&](op::Matmul layout, auto a, auto b, auto result) {
    return compile(context, {layout, {heads, 1}, a(call.inputs[0]), b(call.inputs[1]), result(call.outputs[0])},
                   call.scratch);
  };
  switch (matmul.result) {
    case op::HeadMatmul::Result::neurons: return run({.transpose_b = true}, vectors, matrix, neurons);
    case op::HeadMatmul::Result::vectors: return run({}, neurons, matrix, vectors);
    case op::HeadMatmul::Result::matrix: break;
  }
  return run({.transpose_a = true}, neurons, vectors, matrix);
}

}  // namespace whelp::cuda
