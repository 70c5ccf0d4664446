#include "backends/cuda/mma/lora.h"

#include "backends/cuda/gemm/cublas.h"
#include "backends/cuda/gemm/strided_gemm.h"

// What the kernels of mma/ do not take is a product of cuBLASLt's for each band.

namespace whelp::cuda {
namespace {

using Side = StridedProduct::Side;

/// A band's part of each of the three kinds of tensor.
struct BandParts {
  [[nodiscard]] Side full_precision(const Operand& x) const {
    return {x, x.rows(), band.columns, x.columns(), {}, band.first_column};
  }
  [[nodiscard]] Side thin(const Operand& x) const { return {x, x.rows(), rank, x.columns(), {}, index * rank}; }
  [[nodiscard]] Side weights(const Operand& x) const { return {x, band.columns, rank, rank, {}, first_weight * rank}; }

  op::LoraUp::Band band;
  int64_t index, first_weight, rank;
};

/// product_of(BandParts) gives a band's layout and sides.
template <typename ProductOf>
Launch for_each_band(Context& context, const op::LoraUp& up, const Instruction& call, ProductOf product_of) {
  std::vector<Launch> launches;
  int64_t first_weight = 0;
  for (const op::LoraUp::Band& band : up.bands) {
    StridedProduct product =
        product_of(BandParts{band, std::ssize(launches), first_weight, call.inputs[op::LoraUp::kB].columns()});
    product.grid = {1, 1};
    product.factor = up.scale;
    launches.push_back(compile(context, product, call.scratch));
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
  const Operand& thin = call.inputs[op::LoraUp::kThin];
  const Operand& b = call.inputs[op::LoraUp::kB];
  const Operand& y = call.outputs[0];
  const auto product = [&](const BandParts& parts) -> StridedProduct {
    return {.layout = {.transpose_b = true},
            .a = parts.thin(thin),
            .b = parts.weights(b),
            .result = parts.full_precision(y)};
  };
  return in_order({y.accumulate ? Launch{} : clear_gaps(up, y),
                   mma::suits(up, b, y) ? mma::lora_up(context, up, call) : for_each_band(context, up, call, product)});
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
  const auto dthin = [&](const BandParts& parts) -> StridedProduct {
    return {.a = parts.full_precision(dy), .b = parts.weights(b), .result = parts.thin(call.outputs[Op::kDthin])};
  };
  const auto db = [&](const BandParts& parts) -> StridedProduct {
    return {.layout = {.transpose_a = true},
            .a = parts.full_precision(dy),
            .b = parts.thin(call.inputs[Op::kThin]),
            .result = parts.weights(call.outputs[Op::kDb])};
  };
  return in_order({for_each_band(context, grad.up, call, dthin), for_each_band(context, grad.up, call, db)});
}

}  // namespace whelp::cuda
