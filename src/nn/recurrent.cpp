#include <cmath>

#include "graph/functions.h"
#include "graph/primitives.h"
#include "nn/activations.h"
#include "nn/call.h"
#include "nn/limits.h"
#include "nn/parameters.h"
#include "whelp/nn.h"

// The layers whose memory of earlier tokens has a fixed size, and the norm that follows one of them.

namespace whelp::nn {
namespace {

// Mamba 2 draws exp(A_log) evenly from 1 to 16, and the logarithm of the time step from those of 0.001 to 0.1. These
// have the same means and deviations, so that heads begin with memories of a few tokens to a thousand.
constexpr Parameter::Init kFirstLogRate{1.96F, 0.67F};
constexpr Parameter::Init kFirstStepBias{-4.6F, 1.33F};

/// Absent if every sequence is one document from its start.
whelp::Value positions_of(const Pass& pass) { return pass.packed || pass.cache ? pass.positions : whelp::Value{}; }

/// Empty unless the pass decodes. Layers that share a scope for their weights still have a pool each.
StateSlots states_of(const Site& site, DType dtype, int64_t width) {
  if (!site.pass().cache) return {};
  const Pass::Cache& cache = *site.pass().cache;
  const std::string name = fmt::format("{} states of {}", cache.state_rows, (site.scope / site.index).name());
  return {cache.state_slots, site.scope.graph().variable({Role::cache, name}, {dtype, {cache.state_rows, width}})};
}

op::DeltaRule checked_rule(const Call& call, const DeltaRuleOptions& options) {
  const int64_t width = call.rows().width;
  const int64_t heads = call.rows(1).width;
  const int64_t key_heads = options.key_heads == 0 ? heads : options.key_heads;
  call.require(call.rows(2).width == heads, "a and b must have a column for each head, not {} and {}", heads,
               call.rows(2).width);
  call.require_size("heads", heads, kMaxHeads);
  call.require(key_heads > 0 && heads % key_heads == 0, "the heads of values ({}) must be a multiple of key_heads ({})",
               heads, key_heads);
  const int64_t key_size = options.key_size == 0 ? width / (2 * key_heads + heads) : options.key_size;
  call.require_size("the size of a head of keys", key_size, op::DeltaRule::kMaxHeadSize);
  const int64_t values = width - 2 * key_heads * key_size;
  call.require(values > 0 && values % heads == 0 && (options.key_size != 0 || values == heads * key_size),
               "a width of {} does not divide among {} heads each of queries and keys, and {} of values", width,
               key_heads, heads);
  call.require_size("the size of a head of values", values / heads, op::DeltaRule::kMaxHeadSize);
  return {.key_heads = static_cast<int>(key_heads),
          .value_heads = static_cast<int>(heads),
          .key_size = static_cast<int>(key_size),
          .value_size = static_cast<int>(values / heads)};
}

}  // namespace

Value causal_convolution(const Scope& scope, const Value& x, const ConvolutionOptions& options) {
  Call call("causal_convolution", scope, x);
  call.require_whole_rows();
  call.require(options.taps >= 2 && options.taps <= op::Convolution::kMaxTaps, "taps must be from 2 to {}, not {}",
               op::Convolution::kMaxTaps, options.taps);
  const int64_t width = x.width();
  const std::string form = fmt::format("{} taps {} a bias", options.taps, options.bias ? "with" : "without");
  call.claim(fmt::format("a convolution of {} and {}", width, form));
  call.step.memory = {LayerMemory::Kind::pooled_state};
  call.label(call.step.scope);
  const auto build = [=](const Site& site) {
    const Pass& pass = site.pass();
    const TensorType type{full_precision(pass.precision), {width, 1, options.taps}};
    // As much as PyTorch's uniform distribution has.
    const Parameter::Init init{.deviation = 1 / std::sqrt(3 * static_cast<float>(options.taps))};
    const whelp::Value weight = site.scope.graph().parameter({(site.scope / "weight").name(), type.shape, init}, type);
    const whelp::Value bias = options.bias ? learned_vector(site.scope / "bias", width, {}) : whelp::Value{};
    return convolution({options.taps, pass.length, options.silu}, site[0], weight, bias, positions_of(pass),
                       states_of(site, pass.precision, (options.taps - 1) * width));
  };
  return call.gives(call.rows(), build, form + (options.silu ? " silu" : ""));
}

Value gated_delta_rule(const Scope& scope, const Value& qkv, const Value& a, const Value& b,
                       const DeltaRuleOptions& options) {
  Call call("gated_delta_rule", scope, qkv, a, b);
  call.require_whole_rows();
  const op::DeltaRule sizes = checked_rule(call, options);
  call.claim(fmt::format("a gated delta rule of {} heads", sizes.value_heads));
  call.step.memory = {LayerMemory::Kind::pooled_state};
  call.label(call.inner_name("heads"));
  const auto build = [sizes](const Site& site) {
    const DType full = full_precision(site.pass().precision);
    op::DeltaRule rule = sizes;
    rule.length = site.pass().length;
    const whelp::Value log_rate = learned_vector(site.scope / "A_log", rule.value_heads, kFirstLogRate);
    const whelp::Value step_bias = learned_vector(site.scope / "dt_bias", rule.value_heads, kFirstStepBias);
    const whelp::Value step = (*find_activation("softplus"))(cast(site[1], full) + step_bias);
    // Broadcast first, the rate joins the step's kernel.
    const whelp::Value rate = exp(broadcast(log_rate, step.type()));
    const whelp::Value log_decay = -(rate * step);
    const whelp::Value beta = sigmoid(cast(site[2], full));
    return delta_rule(rule, site[0], log_decay, beta, positions_of(site.pass()),
                      states_of(site, full, rule.state_width()));
  };
  return call.gives({1, sizes.value_width()}, build, fmt::format("{} {}", sizes.key_heads, sizes.key_size));
}

Value gated_rms_norm(const Scope& scope, const Value& x, const Value& gate, int heads, float epsilon) {
  Call call("gated_rms_norm", scope, x, gate);
  call.require_whole_rows();
  call.require_norm(epsilon, 0);
  call.require(gate.width() == x.width(), "the gate has a width of {}, but x one of {}", gate.width(), x.width());
  call.require(heads > 0 && x.width() % heads == 0, "a width of {} does not divide among {} heads", x.width(), heads);
  const int64_t size = x.width() / heads;
  call.require_size("a head's size", size, kMaxWidth);
  call.claim(fmt::format("rms_norm of {}", size));
  call.label(call.step.scope);
  const auto build = [=](const Site& site) {
    const whelp::Value weight = learned_vector(site.scope / "weight", size, {1});
    if (site.pass().stacked && op::GatedNorm::takes(size)) return gated_norm(site[0], site[1], weight, epsilon);
    const whelp::Value normed = rms_norm(reshape(site[0], {site[0].rows() * heads, size}), weight, epsilon);
    return silu_gate(site[1], reshape(normed, site[0].type().shape));
  };
  return call.gives(call.rows(), build, fmt::format("{} {}", heads, detail(epsilon)));
}

}  // namespace whelp::nn
