#include "backends/cuda/mma/lora.h"

#include "backends/cuda/gemm/cublas.h"
#include "backends/cuda/gemm/strided_gemm.h"

// What the kernels of mma/ do not take is a GEMM of cuBLASLt's for each band.

namespace whelp::cuda {
namespace {

using View = StridedGemm::View;

/// A band's part of each of the three kinds of tensor.
struct BandParts {
  [[nodiscard]] View full_width(const Operand& x) const {
    return {x, x.rows(), band.columns, x.columns(), {}, band.first_column};
  }
  [[nodiscard]] View low_rank(const Operand& x) const { return {x, x.rows(), rank, x.columns(), {}, index * rank}; }
  [[nodiscard]] View weights(const Operand& x) const { return {x, band.columns, rank, rank, {}, first_weight * rank}; }

  op::LoraUp::Band band;
  int64_t index, first_weight, rank;
};

/// gemm_of(BandParts) gives a band's layout and operands.
template <typename GemmOf>
Launch for_each_band(Context& context, const op::LoraUp& up, const Instruction& call, GemmOf gemm_of) {
  std::vector<Launch> launches;
  int64_t first_weight = 0;
  for (const op::LoraUp::Band& band : up.bands) {
    StridedGemm gemm =
        gemm_of(BandParts{band, std::ssize(launches), first_weight, call.inputs[op::LoraUp::kB].columns()});
    gemm.grid = {1, 1};
    gemm.factor = up.scale;
    launches.push_back(compile(context, gemm, call.scratch));
    first_weight += band.columns;
  }
  return in_order(std::move(launches));
}

/// Of the columns that are in no band.
Launch clear_gaps(const op::LoraUp& up, const Operand& y) {
  std::vector<Launch> launches;
  const auto clear = [&](int64_t first, int64_t end) {
    if (first == end) return;
    const int64_t size = size_of(y.dtype);
    launches.emplace_back([corner = pointer(y) + first * size, pitch = y.columns() * size, width = (end - first) * size,
                           rows = y.rows()](cudaStream_t stream) {
      check(cudaMemset2DAsync(corner, pitch, 0, width, rows, stream), "clearing columns");
    });
  };
  int64_t done = 0;
  for (const auto& [first_column, columns] : up.bands) {
    clear(done, first_column);
    done = first_column + columns;
  }
  clear(done, y.columns());
  return in_order(std::move(launches));
}

}  // namespace

int64_t scratch_bytes(Context&, const op::LoraUp& up, const Instruction& call) {
  return mma::suits(up, call.inputs[op::LoraUp::kB], call.outputs[0]) ? 0 : Cublas::kWorkspaceBytes;
}

Launch compile(Context& context, const op::LoraUp& up, const Instruction& call) {
  const Operand& low_rank = call.inputs[op::LoraUp::kLowRank];
  const Operand& b = call.inputs[op::LoraUp::kB];
  const Operand& y = call.outputs[0];
  const auto gemm = [&](const BandParts& parts) -> StridedGemm {
    return {.layout = {.transpose_b = true},
            .a = parts.low_rank(low_rank),
            .b = parts.weights(b),
            .result = parts.full_width(y)};
  };
  return in_order({y.accumulate ? Launch{} : clear_gaps(up, y),
                   mma::suits(up, b, y) ? mma::lora_up(context, up, call) : for_each_band(context, up, call, gemm)});
}

int64_t scratch_bytes(Context& context, const op::LoraUpGrad& grad, const Instruction& call) {
  using Op = op::LoraUpGrad;
  return mma::suits(grad.up, call.inputs[Op::kB], call.inputs[Op::kDy])
             ? mma::lora_up_grad_scratch_bytes(context, grad.up, call)
             : Cublas::kWorkspaceBytes;
}

Launch compile(Context& context, const op::LoraUpGrad& grad, const Instruction& call) {
  using Op = op::LoraUpGrad;
  const Operand& b = call.inputs[Op::kB];
  const Operand& dy = call.inputs[Op::kDy];
  if (mma::suits(grad.up, b, dy)) return mma::lora_up_grad(context, grad.up, call);
  const auto dlow_rank = [&](const BandParts& parts) -> StridedGemm {
    return {.a = parts.full_width(dy), .b = parts.weights(b), .result = parts.low_rank(call.outputs[Op::kDlowRank])};
  };
  const auto db = [&](const BandParts& parts) -> StridedGemm {
    return {.layout = {.transpose_a = true},
            .a = parts.full_width(dy),
            .b = parts.low_rank(call.inputs[Op::kLowRank]),
            .result = parts.weights(call.outputs[Op::kDb])};
  };
  return in_order({for_each_band(context, grad.up, call, dlow_rank), for_each_band(context, grad.up, call, db)});
}

}  // namespace whelp::cuda
