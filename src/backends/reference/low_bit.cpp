#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.h"

namespace whelp::reference {

float largest_magnitude(std::span<const double> values) {
  double largest = 0;
  for (const double value : values) largest = std::isnan(value) ? value : std::max(largest, std::abs(value));
  return static_cast<float>(largest);
}

double scale_of_row(const Array& scales, int64_t row, int64_t rows) {
  return scales ? scales[row / (rows / scales.size())] : 1;
}

Array load_matrix(const Operand& matrix, int bits, int64_t columns) {
  if (bits == 0) return load(matrix);
  const auto* bytes = reinterpret_cast<const uint8_t*>(host_pointer(matrix.address()));
  Array codes(matrix.rows(), columns);
  for (int64_t r = 0; r < codes.rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) codes(r, c) = packed_code(bytes + r * matrix.columns(), c, bits);
  }
  return codes;
}

void run(const op::Quantize& quantize, const Instruction& call) {
  using Op = op::Quantize;
  const Array x = load(call.inputs[Op::kX]);
  const Array given = load(call.inputs[Op::kGivenScales]);
  Array codes(call.outputs[Op::kCodes]);
  Array scales(call.outputs[Op::kScales]);
  for (int64_t r = 0; r < x.rows; ++r) {
    if (scales)
      scales[r] = quantize.range.scale_for(largest_magnitude(std::span(x.values).subspan(r * x.columns, x.columns)));
    const auto scale = static_cast<float>(scale_of_row(given ? given : scales, r, x.rows));
    for (int64_t c = 0; c < x.columns; ++c) {
      codes(r, c) = code_of(static_cast<float>(x(r, c)), scale, quantize.range) - quantize.range.offset();
    }
  }
  store(codes, call.outputs[Op::kCodes]);
  store(scales, call.outputs[Op::kScales]);
}

void run(const op::QuantizeWeights& quantize, const Instruction& call) {
  using Op = op::QuantizeWeights;
  const Array w = load(call.inputs[0]);
  Array codes(call.outputs[Op::kCodes]);
  Array scales(call.outputs[Op::kScales]);
  const int64_t size = w.size() / scales.size();
  for (int64_t index = 0; index < scales.size(); ++index) {
    const std::span matrix = std::span(w.values).subspan(index * size, size);
    double mean = 0;
    for (const double value : matrix) mean += std::abs(value) / static_cast<double>(size);
    scales[index] = weight_scale(quantize.format, largest_magnitude(matrix), static_cast<float>(mean));
  }
  for (int64_t r = 0; r < w.rows; ++r) {
    const auto scale = static_cast<float>(scale_of_row(scales, r, w.rows));
    for (int64_t c = 0; c < w.columns; ++c)
      codes(r, c) = weight_code(quantize.format, static_cast<float>(w(r, c)), scale);
  }
  store(codes, call.outputs[Op::kCodes]);
  store(scales, call.outputs[Op::kScales]);
}

void run(const op::Dequantize& dequantize, const Instruction& call) {
  const Array codes = load(call.inputs[0]);
  const Array scales = load(call.inputs[1]);
  Array x(call.outputs[0]);
  for (int64_t r = 0; r < x.rows; ++r) {
    for (int64_t c = 0; c < x.columns; ++c)
      x(r, c) = (codes(r, c) + dequantize.offset) * scale_of_row(scales, r, x.rows);
  }
  store(x, call.outputs[0]);
}

void run(const op::UnpackCodes& unpack, const Instruction& call) {
  const Array matrix = load_matrix(call.inputs[0], unpack.bits, unpack.columns);
  Array codes(call.outputs[0]);
  for (int64_t r = 0; r < codes.rows; ++r) {
    for (int64_t c = 0; c < unpack.columns; ++c) codes(r, c) = matrix(r, c);
  }
  store(codes, call.outputs[0]);
}

void run(const op::IntegerMatmul& matmul, const Instruction& call) {
  using Op = op::IntegerMatmul;
  const Array a = load(call.inputs[Op::kA]);
  const Array b = load(call.inputs[Op::kB]);
  const Array a_scales = load(call.inputs[Op::kAScales]);
  const Array b_scales = load(call.inputs[Op::kBScales]);
  Array y(call.outputs[0]);
  for (int64_t t = 0; t < y.rows; ++t) {
    for (int64_t i = 0; i < y.columns; ++i) {
      const int64_t row = a.rows == y.rows ? t : t * matmul.heads + i / (y.columns / matmul.heads);
      for (int64_t l = 0; l < a.columns; ++l) y(t, i) += (a(row, l) + matmul.a_offset) * b(i, l);
      y(t, i) *= scale_of_row(a_scales, row, a.rows) * scale_of_row(b_scales, i, b.rows);
    }
  }
  store(y, call.outputs[0]);
}

void run(const op::DequantizeBlocks&, const Instruction& call) {
  Array weights(call.outputs[0]);
  auto next = weights.values.begin();
  for (const Operand& matrix : call.inputs) next = std::ranges::copy(load(matrix).values, next).out;
  store(weights, call.outputs[0]);
}

void run(const op::QuantizedMatmul& matmul, const Instruction& call) {
  run(op::Matmul{.transpose_b = !matmul.transposed}, call);
}

}  // namespace whelp::reference
