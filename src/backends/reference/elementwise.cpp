#include <cmath>
#include <numbers>

#include "backends/reference/kernels.h"

namespace whelp::reference {
namespace {

constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

double gelu_tanh(double x) { return std::tanh(kGeluScale * (x + kGeluCubic * x * x * x)); }
double gelu(double x) { return x * ((1 + gelu_tanh(x)) / 2); }
double gelu_slope(double x) {
  const double t = gelu_tanh(x);
  return (1 + t) / 2 + x / 2 * (1 - t * t) * kGeluScale * (1 + 3 * kGeluCubic * x * x);
}
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * sigmoid(x); }
double silu_slope(double x) { return sigmoid(x) * (1 + x * (1 - sigmoid(x))); }

}  // namespace

void run(const op::Zeros&, const Instruction& call) { store(Array(call.outputs[0]), call.outputs[0]); }

void run(const op::Add&, const Instruction& call) {
  Array a = load(call.inputs[0]);
  const Array b = load(call.inputs[1]);
  for (int64_t i = 0; i < a.size(); ++i) a[i] += b[i];
  store(a, call.outputs[0]);
}

void run(const op::Dropout& dropout, const Instruction& call) {
  Array x = load(call.inputs[0]);
  for (int64_t r = 0; r < x.rows; ++r) {
    for (int64_t c = 0; c < x.columns; ++c) x(r, c) *= dropout_factor(dropout.site, call.inputs[1], r, 0, c);
  }
  store(x, call.outputs[0]);
}

void run(const op::Gelu&, const Instruction& call) {
  Array x = load(call.inputs[0]);
  for (double& value : x.values) value = gelu(value);
  store(x, call.outputs[0]);
}

void run(const op::GeluGrad&, const Instruction& call) {
  Array dy = load(call.inputs[0]);
  const Array x = load(call.inputs[1]);
  for (int64_t i = 0; i < x.size(); ++i) dy[i] *= gelu_slope(x[i]);
  store(dy, call.outputs[0]);
}

void run(const op::SwiGlu& glu, const Instruction& call) {
  const auto activation = glu.gelu ? gelu : silu;
  const Array gate_up = load(call.inputs[0]);
  Array y(call.outputs[0]);
  for (int64_t r = 0; r < y.rows; ++r) {
    for (int64_t c = 0; c < y.columns; ++c) y(r, c) = activation(gate_up(r, c)) * gate_up(r, y.columns + c);
  }
  store(y, call.outputs[0]);
}

void run(const op::SwiGluGrad& grad, const Instruction& call) {
  const auto activation = grad.glu.gelu ? gelu : silu;
  const auto slope = grad.glu.gelu ? gelu_slope : silu_slope;
  const Array dy = load(call.inputs[op::SwiGluGrad::kDy]);
  const Array gate_up = load(call.inputs[op::SwiGluGrad::kGateUp]);
  Array dgate_up(call.outputs[0]);
  for (int64_t r = 0; r < dy.rows; ++r) {
    for (int64_t c = 0; c < dy.columns; ++c) {
      dgate_up(r, c) = dy(r, c) * gate_up(r, dy.columns + c) * slope(gate_up(r, c));
      dgate_up(r, dy.columns + c) = dy(r, c) * activation(gate_up(r, c));
    }
  }
  store(dgate_up, call.outputs[0]);
}

void run(const op::SumRows&, const Instruction& call) {
  const Array x = load(call.inputs[0]);
  Array sums(call.outputs[0]);
  for (int64_t r = 0; r < x.rows; ++r) {
    for (int64_t c = 0; c < x.columns; ++c) sums[c] += x(r, c);
  }
  store(sums, call.outputs[0]);
}

}  // namespace whelp::reference
