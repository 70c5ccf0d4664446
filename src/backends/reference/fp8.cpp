#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.h"

namespace whelp::reference {
namespace {

op::Fp8Scaling& scaling_in(const Operand& operand) {
  return *reinterpret_cast<op::Fp8Scaling*>(host_pointer(operand.address()));
}

/// Any further columns of the operand are 0.
void store_transposed(const Array& x, const Operand& operand) {
  Array transposed(operand);
  for (int64_t r = 0; transposed && r < x.rows; ++r) {
    for (int64_t c = 0; c < x.columns; ++c) transposed(c, r) = x(r, c);
  }
  store(transposed, operand);
}

}  // namespace

void run(const op::ToFp8&, const Instruction& call) {
  using Op = op::ToFp8;
  op::Fp8Scaling& scaling = scaling_in(call.inputs[Op::kScaling]);
  Array x = load(call.inputs[Op::kX]);
  for (double& value : x.values) {
    scaling.amax = std::fmax(scaling.amax, static_cast<float>(std::abs(value)));
    value /= scaling.scale;
  }
  store(x, call.outputs[Op::kCodes]);
  store_transposed(x, call.outputs[Op::kTransposed]);
}

void run(const op::FromFp8&, const Instruction& call) {
  Array x = load(call.inputs[op::FromFp8::kCodes]);
  const double scale = load(call.inputs[op::FromFp8::kScale])[0];
  for (double& value : x.values) value *= scale;
  store(x, call.outputs[0]);
}

void run(const op::TransposeFp8&, const Instruction& call) { store_transposed(load(call.inputs[0]), call.outputs[0]); }

void run(const op::Fp8Matmul&, const Instruction& call) {
  using Op = op::Fp8Matmul;
  const Array a = load(call.inputs[Op::kA]);
  const Array b = load(call.inputs[Op::kB]);
  const Array bias = load(call.inputs[Op::kBias]);
  const double scale = scaling_in(call.inputs[Op::kAScaling]).scale * scaling_in(call.inputs[Op::kBScaling]).scale;
  Array y(call.outputs[0]);
  for (int64_t i = 0; i < y.rows; ++i) {
    for (int64_t j = 0; j < y.columns; ++j) {
      double sum = 0;
      for (int64_t l = 0; l < a.columns; ++l) sum += a(i, l) * b(j, l);
      y(i, j) = scale * sum + (bias ? bias[j] : 0);
    }
  }
  store(y, call.outputs[0]);
}

void run(const op::AdvanceFp8Scalings& advance, const Instruction& call) {
  for (const Operand& operand : call.inputs) {
    auto& [scale, amax, history] = scaling_in(operand);
    if (amax > 0 && std::isfinite(amax)) {
      std::shift_right(history.begin(), history.end(), 1);
      history[0] = amax;
    }
    amax = 0;
    const float largest = std::ranges::max(history);
    if (largest == 0) continue;
    scale = op::AdvanceFp8Scalings::kLeastScale;
    while (largest > scale * advance.largest_code) scale *= 2;
  }
}

}  // namespace whelp::reference
