#include <algorithm>

#include "backends/cuda/gemm/cublas.h"
#include "backends/cuda/gemm/tuning.h"
#include "backends/cuda/quant/blocks.h"
#include "backends/cuda/runtime/scratch.h"
#include "core/error.h"

// Slabs of the matrix's rows are dequantized into scratch, one at a time, for cuBLASLt. That is bound by the tensor
// cores from about a thousand tokens on, and below that by writing and reading the floats. So a few dozen tokens go to
// the GEMV instead.

namespace whelp::cuda {
namespace {

using Op = op::QuantizedMatmul;

constexpr int64_t kMostGemvRows = 48;
/// Enough tiles to fill the chip several times.
constexpr int64_t kMostSlabBytes = Op::kMostScratchBytes / 2;
/// A slab has a multiple of so many rows, which keeps its part of every operand aligned as a whole tensor is.
constexpr int64_t kRowsAtOnce = 128;

bool suits_gemv(const Op& matmul, const Instruction& call) {
  const Operand& x = call.inputs[Op::kX];
  const Operand& bias = call.inputs[Op::kBias];
  return !matmul.transposed && x.rows() <= kMostGemvRows && x.dtype != DType::f32 && (!bias || bias.dtype == x.dtype);
}

/// The kernels of one instruction, and their places in its scratch.
class Slabs {
 public:
  Slabs(const Op& matmul, const Instruction& call) : transposed_(matmul.transposed), call_(call), scratch_(call) {
    const Operand& matrix = call.inputs[Op::kMatrix];
    const DType dtype = call.inputs[Op::kX].dtype;
    const int64_t most_rows =
        std::max<int64_t>(kMostSlabBytes / bytes_of(dtype, kRowsAtOnce * matrix.columns()), 1) * kRowsAtOnce;
    const int64_t count = ceil_div(matrix.rows(), most_rows);
    const int64_t rows = std::min(round_up(ceil_div(matrix.rows(), count), kRowsAtOnce), matrix.rows());
    workspace_ = scratch_.reserve({DType::i8, {Cublas::kWorkspaceBytes}});
    slab_ = scratch_.reserve({dtype, {rows, matrix.columns()}});
    const Operand& y = call.outputs[0];
    if (transposed_ && count > 1 && y.dtype != DType::f32) sums_ = scratch_.reserve({DType::f32, y.shape});
  }

  [[nodiscard]] int64_t scratch_bytes() const { return scratch_.bytes(); }

  [[nodiscard]] Launch launch(Context& context) const {
    const Operand& matrix = call_.inputs[Op::kMatrix];
    std::vector<Launch> launches;
    for (int64_t first = 0; first < matrix.rows(); first += slab_.rows()) {
      Operand slab = slab_;
      slab.shape = {std::min(slab_.rows(), matrix.rows() - first), matrix.columns()};
      launches.push_back(dequantize_rows(BlockMatrix(matrix), first, slab));
      launches.push_back(multiply(context, slab, first));
    }
    if (sums_) launches.push_back(compile(context, op::Cast{}, {op::Cast{}, {sums_}, call_.outputs}));
    return in_order(std::move(launches));
  }

 private:
  /// The slab's rows stand for some columns of the result, or if it is transposed, of x.
  [[nodiscard]] Launch multiply(Context& context, const Operand& slab, int64_t first) const {
    const Operand& x = call_.inputs[Op::kX];
    Operand bias = call_.inputs[Op::kBias];
    if (bias) bias.pieces.front().offset += bytes_of(bias.dtype, first);
    Operand result = sums_ ? sums_ : call_.outputs[0];
    result.accumulate = transposed_ && first > 0;

    const std::string problem =
        fmt::format("{}, slab {} {} {} {} {}{}", Cublas::version(), transposed_ ? "nn" : "nt", format_as(x),
                    format_as(slab), bias ? "bias" : "-", result.accumulate ? "+" : "", format_as(result));
    return pick_fastest(context, problem, {.inputs = {x, slab}, .outputs = {result}}, [&](const Instruction& trial) {
      Gemm gemm{.layout = {.transpose_b = !transposed_},
                .a = trial.inputs[0],
                .b = trial.inputs[1],
                .bias = bias,
                .result = trial.outputs[0],
                .workspace = workspace_.address()};
      Matrices& cut = transposed_ ? gemm.a : gemm.result;
      cut.offset = first;
      cut.width = slab.rows();
      return gemm_candidates(context, gemm);
    });
  }

  bool transposed_;
  const Instruction& call_;
  Scratch scratch_;
  Operand workspace_, slab_, sums_;
};

}  // namespace

int64_t scratch_bytes(Context&, const op::QuantizedMatmul& matmul, const Instruction& call) {
  return suits_gemv(matmul, call) ? 0 : Slabs(matmul, call).scratch_bytes();
}

Launch compile(Context& context, const op::QuantizedMatmul& matmul, const Instruction& call) {
  if (!suits_gemv(matmul, call)) return Slabs(matmul, call).launch(context);
  const Instruction gemv{.inputs = {call.inputs[Op::kX], call.inputs[Op::kMatrix], {}, call.inputs[Op::kBias]},
                         .outputs = call.outputs};
  return gemv_on_blocks(context, {}, as_fused_gemv(gemv));
}

}  // namespace whelp::cuda
