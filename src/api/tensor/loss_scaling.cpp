#include "api/tensor/loss_scaling.h"

#include <cmath>
#include <limits>

#include "api/tensor/call.h"
#include "core/error.h"
#include "graph/functions.h"

namespace whelp {
namespace {

using Floats = std::numeric_limits<float>;

constexpr std::string_view kUnscaleClip = "unscale_clip";
constexpr const char* kLossScale = "loss_scale";
/// From here to its reciprocal, 1 / scale is a normal number too, which no device flushes to 0.
constexpr float kLeastLossScale = Floats::min();

TensorCall call_on(const std::vector<Tensor>& gradients) {
  if (gradients.empty()) refuse("{} needs at least one tensor, which may have no elements", kUnscaleClip);
  TensorCall call(kUnscaleClip);
  for (size_t i = 0; i < gradients.size(); ++i) {
    call.add(gradients[i], fmt::format("gradient {}", i), {DType::f64, DType::f32, DType::f16, DType::bf16});
  }
  return call;
}

/// The call's last argument is the loss scale. If that is absent, it is one of `inputs`.
GradientCheck run_unscale_clip(const TensorCall& call, double max_norm, const std::map<std::string, float>& inputs) {
  const double limit = checked_max_norm(kUnscaleClip, max_norm);
  const auto build = [&](Graph& graph, std::span<const Value> arguments) {
    const Value scale = arguments.back() ? arguments.back() : graph.input(kLossScale, {DType::f32, {1}});
    std::vector<Value> gradients(arguments.begin(), arguments.end() - 1);
    std::erase_if(gradients, [](Value gradient) { return !gradient; });
    const Clipping clipping = gradient_clip(gradients, limit, scale);
    scale_in_place(clipping.factor, gradients);
    return std::vector{clipping.norm, clipping.found_inf};
  };
  const std::vector<Tensor> results = call.run(fmt::format("max_norm {}", limit), build, inputs);
  return {results[0], results[1]};
}

}  // namespace

double checked_max_norm(std::string_view function, double max_norm) {
  if (!(max_norm >= 0)) refuse("{}: max_norm must be above 0, or 0 for no clipping, not {}", function, max_norm);
  return std::isinf(max_norm) ? 0 : max_norm;
}

op::UpdateLossScale checked_scaling_policy(std::string_view function, int growth_interval, double backoff) {
  if (growth_interval < 1) refuse("{}: growth_interval must be 1 or more, not {}", function, growth_interval);
  if (!(backoff >= Floats::min() && backoff <= 1)) {
    refuse("{}: backoff must be above 0 and at most 1, not {}", function, backoff);
  }
  return {growth_interval, static_cast<float>(backoff)};
}

GradientCheck unscale_clip(const std::vector<Tensor>& gradients, double max_norm, double loss_scale) {
  if (!(loss_scale >= kLeastLossScale && loss_scale <= 1 / kLeastLossScale)) {
    refuse("{}: loss_scale must be above 0 and within f32's range (2^-126 to 2^126), not {}", kUnscaleClip, loss_scale);
  }
  TensorCall call = call_on(gradients);
  call.skip();
  return run_unscale_clip(call, max_norm, {{kLossScale, static_cast<float>(loss_scale)}});
}

GradientCheck unscale_clip(const std::vector<Tensor>& gradients, double max_norm, const Tensor& loss_scale) {
  TensorCall call = call_on(gradients);
  call.add_number(loss_scale, kLossScale, DType::f32);
  return run_unscale_clip(call, max_norm, {});
}

GradientCheck unscale_clip(const Tensor& gradient, double max_norm, double loss_scale) {
  return unscale_clip(std::vector{gradient}, max_norm, loss_scale);
}

GradientCheck unscale_clip(const Tensor& gradient, double max_norm, const Tensor& loss_scale) {
  return unscale_clip(std::vector{gradient}, max_norm, loss_scale);
}

void update_loss_scale(const Tensor& found_inf, const Tensor& scale, const Tensor& tracker, int growth_interval,
                       double backoff) {
  constexpr std::string_view kFunction = "update_loss_scale";
  op::UpdateLossScale policy = checked_scaling_policy(kFunction, growth_interval, backoff);
  policy.lowest = kLeastLossScale;
  policy.highest = 1 / kLeastLossScale;
  TensorCall call(kFunction);
  call.add_number(found_inf, "found_inf", DType::f32);
  call.add_number(scale, "scale", DType::f32);
  call.add_number(tracker, "tracker", DType::i32);
  call.run(fmt::format("growth_interval {}, backoff {}", growth_interval, backoff),
           [&](Graph&, std::span<const Value> arguments) {
             update_loss_scale(policy, arguments[0], arguments[1], arguments[2]);
             return std::vector<Value>{};
           });
}

}  // namespace whelp
