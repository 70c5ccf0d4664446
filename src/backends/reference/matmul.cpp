#include "backends/reference/kernels.h"

namespace whelp::reference {

void run(const op::Matmul& product, const Instruction& call) {
  const Array a = load(call.inputs[op::Matmul::kA]);
  const Array b = load(call.inputs[op::Matmul::kB]);
  const Array bias = load(call.inputs[op::Matmul::kBias]);
  const auto [m, n, k] = ProductSizes(product, call);
  Array y(call.outputs[0]);
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      double sum = bias ? bias[j] : 0;
      for (int64_t l = 0; l < k; ++l) {
        sum += (product.transpose_a ? a(l, i) : a(i, l)) * (product.transpose_b ? b(j, l) : b(l, j));
      }
      y(i, j) = sum;
    }
  }
  store(y, call.outputs[0]);
}

}  // namespace whelp::reference
