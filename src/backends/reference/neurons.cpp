#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.h"
#include "core/paired_mask.h"

namespace whelp::reference {
namespace {

/// Rotates every pair of a neuron tensor, forwards for a sign of 1 and back for −1.
void rotate(Array& x, const Array& positions, const op::ReluRotate& rotation, double sign) {
  const int64_t neurons = x.columns / rotation.heads;
  for (int64_t t = 0; t < x.rows; ++t) {
    for (int64_t c = 0; c < x.columns; c += 2) {
      const double exponent = -static_cast<double>(c % neurons) / static_cast<double>(neurons);
      const double angle = sign * positions[t] * std::pow(rotation.base, exponent);
      const double even = x(t, c);
      const double odd = x(t, c + 1);
      x(t, c) = positions[t] < 0 ? 0 : even * std::cos(angle) - odd * std::sin(angle);
      x(t, c + 1) = positions[t] < 0 ? 0 : odd * std::cos(angle) + even * std::sin(angle);
    }
  }
}

/// NaN stays NaN.
double relu(double x) { return x < 0 ? 0 : x; }

}  // namespace

void run(const op::HeadMatmul& matmul, const Instruction& call) {
  using Result = op::HeadMatmul::Result;
  const Array a = load(call.inputs[0]);
  const Array b = load(call.inputs[1]);
  Array y(call.outputs[0]);
  const Array& neurons = matmul.result == Result::neurons ? y : a;
  for (int64_t t = 0; t < neurons.rows; ++t) {
    for (int64_t i = 0; i < neurons.columns; ++i) {
      const int64_t vector = t * matmul.heads + i / (neurons.columns / matmul.heads);
      for (int64_t d = 0; d < b.columns; ++d) {
        if (matmul.result == Result::neurons) y(t, i) += a(vector, d) * b(i, d);
        if (matmul.result == Result::vectors) y(vector, d) += a(t, i) * b(i, d);
        if (matmul.result == Result::matrix) y(i, d) += a(t, i) * b(vector, d);
      }
    }
  }
  store(y, call.outputs[0]);
}

void run(const op::ReluRotate& rotation, const Instruction& call) {
  using Op = op::ReluRotate;
  Array u = load(call.inputs[Op::kU]);
  Array fired(call.outputs[Op::kFired]);
  for (int64_t i = 0; i < u.size(); ++i) {
    if (fired && u[i] > 0) fired[i / u.columns] += 1 / static_cast<double>(u.columns);
    u[i] = relu(u[i]);
  }
  rotate(u, load(call.inputs[Op::kPositions]), rotation, 1);
  store(u, call.outputs[Op::kKeys]);
  store(fired, call.outputs[Op::kFired]);
}

void run(const op::ReluRotateGrad& grad, const Instruction& call) {
  using Op = op::ReluRotateGrad;
  Array du = load(call.inputs[Op::kDkeys]);
  const Array u = load(call.inputs[Op::kU]);
  rotate(du, load(call.inputs[Op::kPositions]), grad.rotation, -1);
  for (int64_t i = 0; i < u.size(); ++i) du[i] = u[i] > 0 ? du[i] : 0;
  store(du, call.outputs[0]);
}

void run(const op::ReluGate& gate, const Instruction& call) {
  using Op = op::ReluGate;
  Array y = load(call.inputs[Op::kV]);
  const Array u = load(call.inputs[Op::kU]);
  const Operand& key = call.inputs[Op::kKey];
  for (int64_t t = 0; t < y.rows; ++t) {
    const DropoutRow mask =
        key ? gate.dropout.row(*reinterpret_cast<const DropoutKey*>(host_pointer(key.address())), t) : DropoutRow{};
    for (int64_t i = 0; i < y.columns; ++i) {
      y(t, i) = relu(u(t, i)) * relu(y(t, i)) * (keeps_in_pair(mask, i) ? gate.dropout.scale() : 0);
    }
  }
  store(y, call.outputs[0]);
}

void run(const op::ReluGateGrad& grad, const Instruction& call) {
  using Op = op::ReluGateGrad;
  const Array dy = load(call.inputs[Op::kDy]);
  const Array u = load(call.inputs[Op::kU]);
  const Array y = load(call.inputs[Op::kY]);
  Array du(call.outputs[Op::kDu]);
  Array dv(call.outputs[Op::kDv]);
  for (int64_t i = 0; i < y.size(); ++i) {
    if (!(y[i] > 0)) continue;
    du[i] = dy[i] * y[i] / u[i];
    dv[i] = dy[i] * u[i] * grad.dropout_scale;
  }
  store(du, call.outputs[Op::kDu]);
  store(dv, call.outputs[Op::kDv]);
}

void run(const op::NeuronDots& dots, const Instruction& call) {
  using Op = op::NeuronDots;
  const Array x = load(call.inputs[Op::kX]);
  const Array matrix = load_matrix(call.inputs[Op::kMatrix], dots.bits, x.columns);
  const Array x_scales = load(call.inputs[Op::kXScales]);
  const Array matrix_scales = load(call.inputs[Op::kMatrixScales]);
  const Array where = load(call.inputs[Op::kWhere]);
  Array y(call.outputs[0]);
  for (int64_t t = 0; t < y.rows; ++t) {
    for (int64_t i = 0; i < y.columns; ++i) {
      if (where && !(where(t, i) > 0)) continue;
      const int64_t row = x.rows == y.rows ? t : t * dots.heads + i / (y.columns / dots.heads);
      for (int64_t d = 0; d < x.columns; ++d) y(t, i) += x(row, d) * matrix(i, d);
      y(t, i) *= scale_of_row(x_scales, row, x.rows) * scale_of_row(matrix_scales, i, matrix.rows);
    }
  }
  store(y, call.outputs[0]);
}

void run(const op::NeuronSum& sum, const Instruction& call) {
  using Op = op::NeuronSum;
  Array result(call.outputs[0]);
  const Array y = load(call.inputs[Op::kY]);
  const Array matrix = load_matrix(call.inputs[Op::kMatrix], sum.bits, result.columns);
  const Array y_scales = load(call.inputs[Op::kYScales]);
  const Array matrix_scale = load(call.inputs[Op::kMatrixScale]);
  for (int64_t t = 0; t < y.rows; ++t) {
    for (int64_t d = 0; d < result.columns; ++d) {
      for (int64_t i = 0; i < matrix.rows; ++i) result(t, d) += (y(t, i) + sum.offset) * matrix(i, d);
      result(t, d) *= scale_of_row(y_scales, t, y.rows) * scale_of_row(matrix_scale, 0, 1);
    }
  }
  store(result, call.outputs[0]);
}

}  // namespace whelp::reference
