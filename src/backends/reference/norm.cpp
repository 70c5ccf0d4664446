#include <cmath>

#include "backends/reference/kernels.h"

namespace whelp::reference {

void run(const op::LayerNorm& norm, const Instruction& call) {
  using Op = op::LayerNorm;
  Array x = load(call.inputs[Op::kX]);
  const Array weight = load(call.inputs[Op::kWeight]);
  const Array bias = load(call.inputs[Op::kBias]);
  Array statistics(call.outputs[Op::kStatistics]);
  const auto width = static_cast<double>(x.columns);
  for (int64_t r = 0; r < x.rows; ++r) {
    double mean = 0;
    double variance = 0;
    for (int64_t c = 0; norm.centered && c < x.columns; ++c) mean += x(r, c) / width;
    for (int64_t c = 0; c < x.columns; ++c) variance += (x(r, c) - mean) * (x(r, c) - mean) / width;
    const double scale = 1 / std::sqrt(variance + norm.epsilon);
    for (int64_t c = 0; c < x.columns; ++c) {
      x(r, c) = (x(r, c) - mean) * scale * (weight ? weight[c] : 1) + (bias ? bias[c] : 0);
    }
    statistics(r, 0) = mean;
    statistics(r, 1) = scale;
  }
  store(x, call.outputs[Op::kY]);
  store(statistics, call.outputs[Op::kStatistics]);
}

void run(const op::LayerNormGrad& grad, const Instruction& call) {
  using Op = op::LayerNormGrad;
  const Array dy = load(call.inputs[Op::kDy]);
  const Array x = load(call.inputs[Op::kX]);
  const Array weight = load(call.inputs[Op::kWeight]);
  const Array statistics = load(call.inputs[Op::kStatistics]);
  Array dx(call.outputs[Op::kDx]);
  Array dweight(call.outputs[Op::kDweight]);
  Array dbias(call.outputs[Op::kDbias]);
  const auto width = static_cast<double>(x.columns);
  for (int64_t r = 0; r < x.rows; ++r) {
    const double scale = statistics(r, 1);
    const auto normal = [&](int64_t c) { return (x(r, c) - statistics(r, 0)) * scale; };
    const auto dnormal = [&](int64_t c) { return dy(r, c) * (weight ? weight[c] : 1); };
    double along_ones = 0;
    double along_normal = 0;
    for (int64_t c = 0; c < x.columns; ++c) {
      if (grad.centered) along_ones += dnormal(c) / width;
      along_normal += dnormal(c) * normal(c) / width;
    }
    for (int64_t c = 0; c < x.columns; ++c) {
      dx(r, c) = scale * (dnormal(c) - along_ones - normal(c) * along_normal);
      if (dweight) dweight[c] += dy(r, c) * normal(c);
      if (dbias) dbias[c] += dy(r, c);
    }
  }
  store(dx, call.outputs[Op::kDx]);
  store(dweight, call.outputs[Op::kDweight]);
  store(dbias, call.outputs[Op::kDbias]);
}

}  // namespace whelp::reference
