#include "backends/reference/kernels.h"

namespace whelp::reference {

void run(const op::Matmul& matmul, const Instruction& call) {
  const Array a = load(call.inputs[op::Matmul::kA]);
  const Array b = load(call.inputs[op::Matmul::kB]);
  const Array bias = load(call.inputs[op::Matmul::kBias]);
  const auto [m, n, k] = MatmulSizes(matmul, call);
  Array y(call.outputs[0]);
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      double sum = bias ? bias[j] : 0;
      for (int64_t l = 0; l < k; ++l) {
        sum += (matmul.transpose_a ? a(l, i) : a(i, l)) * (matmul.transpose_b ? b(j, l) : b(l, j));
      }
      y(i, j) = sum;
    }
  }
  store(y, call.outputs[0]);
}

void run(const op::Gemv&, const Instruction& call) {
  using Op = op::Gemv;
  const Array x = load(call.inputs[Op::kX]);
  const Array matrix = load(call.inputs[Op::kMatrix]);
  const Array scales = load(call.inputs[Op::kScales]);
  const Array bias = load(call.inputs[Op::kBias]);
  Array y(call.outputs[0]);
  for (int64_t i = 0; i < y.rows; ++i) {
    for (int64_t j = 0; j < y.columns; ++j) {
      double sum = 0;
      for (int64_t l = 0; l < x.columns; ++l) sum += x(i, l) * matrix(j, l);
      y(i, j) = sum * (scales ? scales[j] : 1) + (bias ? bias[j] : 0);
    }
  }
  store(y, call.outputs[0]);
}

void run(const op::BatchedMatmul& matmul, const Instruction& call) {
  using Op = op::BatchedMatmul;
  const Array a = load(call.inputs[Op::kA]);
  const Array b = load(call.inputs[Op::kB]);
  const Array addend = load(call.inputs[Op::kAddend]);
  const auto [transpose_a, transpose_b] = matmul.layout;
  const int64_t m = call.outputs[0].shape[1];
  const int64_t k = call.inputs[Op::kA].shape[transpose_a ? 1 : 2];
  Array y(call.outputs[0]);
  for (int64_t row = 0; row < y.rows; ++row) {
    const int64_t batch = row / m;
    for (int64_t j = 0; j < y.columns; ++j) {
      double sum = 0;
      for (int64_t l = 0; l < k; ++l) {
        sum += (transpose_a ? a(batch * k + l, row % m) : a(row, l)) *
               (transpose_b ? b(batch * y.columns + j, l) : b(batch * k + l, j));
      }
      y(row, j) = matmul.factor * sum + (addend ? matmul.addend_factor * addend(row, j) : 0);
    }
  }
  store(y, call.outputs[0]);
}

}  // namespace whelp::reference
