#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "backends/reference/kernels.h"

namespace whelp::reference {
namespace {

bool is_finite_in(DType dtype, double value) {
  return std::isfinite(HostTensor::from({dtype, {1}}, {&value, 1}).values()[0]);
}

void store_number(double value, const Operand& operand) {
  Array array(operand);
  array[0] = value;
  store(array, operand);
}

}  // namespace

void run(const op::GradientClip& clip, const Instruction& call) {
  using Op = op::GradientClip;
  const double loss_scale = call.inputs[Op::kLossScale] ? load(call.inputs[Op::kLossScale])[0] : 1;
  double squares = 0;
  bool found_inf = !(loss_scale > 0);
  for (const Operand& gradient : call.inputs | std::views::drop(int{Op::kFirstGradient})) {
    double largest = 0;
    for (const double scaled : load(gradient).values) {
      const double g = scaled / loss_scale;
      squares += g * g;
      largest = std::max(largest, std::abs(g));
    }
    found_inf = found_inf || !is_finite_in(gradient.dtype, largest);
  }
  found_inf = found_inf || !is_finite_in(call.outputs[Op::kNorm].dtype, squares);
  const double norm = found_inf ? std::numeric_limits<double>::infinity() : std::sqrt(squares);
  const bool clipped = clip.max_norm > 0 && !found_inf && norm > clip.max_norm;
  store_number((clipped ? clip.max_norm / (norm + 1e-6) : 1) / loss_scale, call.outputs[Op::kFactor]);
  store_number(norm, call.outputs[Op::kNorm]);
  store_number(found_inf ? 1 : 0, call.outputs[Op::kFoundInf]);
}

void run(const op::ScaleInPlace&, const Instruction& call) {
  const double factor = load(call.inputs[op::ScaleInPlace::kFactor])[0];
  for (const Operand& tensor : call.inputs | std::views::drop(int{op::ScaleInPlace::kFirstTensor})) {
    Array x = load(tensor);
    for (double& value : x.values) value *= factor;
    store(x, tensor);
  }
}

void run(const op::UpdateLossScale& policy, const Instruction& call) {
  using Op = op::UpdateLossScale;
  double scale = load(call.inputs[Op::kScale])[0];
  double tracker = load(call.inputs[Op::kTracker])[0] + 1;
  if (load(call.inputs[Op::kFoundInf])[0] != 0) {
    scale *= policy.backoff;
    tracker = 0;
  } else if (tracker >= policy.growth_interval) {
    scale *= 2;
    tracker = 0;
  }
  store_number(std::clamp<double>(scale, policy.lowest, policy.highest), call.inputs[Op::kScale]);
  store_number(tracker, call.inputs[Op::kTracker]);
}

}  // namespace whelp::reference
