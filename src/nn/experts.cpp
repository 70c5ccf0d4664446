#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "graph/expert_functions.h"
#include "graph/functions.h"
#include "nn/call.h"
#include "nn/limits.h"
#include "whelp/nn.h"

// A sparse mixture of experts (Shazeer et al., 2017), with the names and the shapes of transformers' parameters.

namespace whelp::nn {
namespace {

/// A logit for each expert.
Value router(const Scope& scope, const Value& x, const ExpertOptions& options) {
  Call call("router", scope, x);
  const Shape shape{options.experts, x.width()};
  call.claim(fmt::format("a router from {} to {} experts", x.width(), options.experts));
  call.label(call.step.scope);
  return call.gives({1, options.experts}, [=](const Site& site) {
    const Parameter weight{.shape = shape, .init = {.deviation = options.deviation}, .is_router = true};
    return matmul(site[0], (site.scope / "weight").parameter(weight), {.transpose_b = true});
  });
}

Parameter matrices(const ExpertOptions& options, int64_t outputs, int64_t inputs, std::vector<std::string> parts) {
  return {.shape = {options.experts * outputs, inputs},
          .init = {.deviation = options.deviation},
          .hidden = HiddenLayout::outputs_by_inputs,
          .experts = {options.experts, options.top_k, std::move(parts)}};
}

}  // namespace

Value mixture_of_experts(const Scope& scope, const Value& x, const ExpertOptions& options) {
  const int64_t width = x.width();
  const int64_t size = options.intermediate_size;
  Call call("mixture_of_experts", scope, x);
  call.require_whole_rows();
  call.require_size("the width", width, kMaxWidth);
  call.require_size("experts", options.experts, op::Route::kMostExperts);
  call.require_size("top_k", options.top_k, std::min(options.experts, op::Route::kMostChosen));
  call.require_size("intermediate_size", size, kMaxOutputs / 2 / options.top_k);
  call.claim(fmt::format("{} experts from {} to {}", options.experts, width, size), {.deviation = options.deviation},
             "experts");
  call.take(router(scope / "gate", x, options));
  call.label(call.step.scope);
  const auto build = [=](const Site& site) {
    const whelp::Scope experts = site.scope / "experts";
    const whelp::Value gate_up =
        (experts / "gate_up_proj").parameter(matrices(options, 2 * size, width, {"gate_proj", "up_proj"}));
    const whelp::Value down = (experts / "down_proj").parameter(matrices(options, width, size, {"down_proj"}));
    const Routing routing = route(site[1], {options.top_k, options.normalize});
    const whelp::Value gated = expert_swiglu(routing, expert_matmul(routing, site[0], gate_up, {op::TokenSide::input}));
    return expert_matmul(routing, gated, down, {op::TokenSide::output});
  };
  return call.gives(call.rows(), build, fmt::format("{} of {} {}", options.top_k, size, options.normalize));
}

}  // namespace whelp::nn
