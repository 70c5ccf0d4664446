#include "nn/activations.h"

#include <algorithm>
#include <numbers>
#include <utility>

#include "graph/functions.h"
#include "graph/primitives.h"

namespace whelp {
namespace {

// No exponential may overflow, even in the branch of a `where` that is not taken: its gradient of 0 would become NaN.
// With abs in place of its `where`, softplus would have no slope at 0.
Value softplus(Value x) { return relu(x) + log(1 + exp(where(greater(x, 0), -x, x))); }
Value elu(Value x, float alpha) { return where(greater(x, 0), x, alpha * (exp(minimum(x, 0)) - 1)); }
Value leaky_relu(Value x, float slope) { return where(greater(x, 0), x, x * slope); }

/// A row here is all that an activation needs: nn::activation, a family's hidden_act and Python's whelp.nn find it by
/// its name, and the tests check it on every back end.
constexpr Activation kActivations[]{
    {"relu", "max(x, 0)", [](Value x) { return relu(x); }},
    {"relu2", "relu(x) squared", [](Value x) { return pow(relu(x), 2); }},
    {"relu6", "min(relu(x), 6)", [](Value x) { return minimum(relu(x), 6); }},
    {"leaky_relu", "x above 0, and else negative_slope * x", {}, {{"negative_slope", 0.01F, leaky_relu}}},
    {"elu", "x above 0, and else alpha * (exp(x) - 1)", {}, {{"alpha", 1, elu}}},
    {"silu", "x * sigmoid(x)", [](Value x) { return x * sigmoid(x); }},
    {"gelu", "GELU, exact", [](Value x) { return 0.5 * x * (1 + erf(x * (1 / std::numbers::sqrt2))); }},
    {"gelu_tanh", "GELU, approximated with tanh as in GPT-2", [](Value x) { return gelu(x); }},
    {"quick_gelu", "x * sigmoid(1.702 * x)", [](Value x) { return x * sigmoid(1.702 * x); }},
    {"softplus", "log(1 + exp(x))", softplus},
    {"mish", "x * tanh(softplus(x))", [](Value x) { return x * tanh(softplus(x)); }},
    {"sigmoid", "1 / (1 + exp(-x))", [](Value x) { return sigmoid(x); }},
    {"tanh", "the hyperbolic tangent", [](Value x) { return tanh(x); }},
    {"soft_cap", "cap * tanh(x / cap)", {}, {{"cap", 30, soft_capped}}},
};

/// What Hugging Face also calls them.
constexpr std::pair<std::string_view, std::string_view> kOtherNames[]{{"gelu_new", "gelu_tanh"},
                                                                      {"gelu_fast", "gelu_tanh"},
                                                                      {"gelu_pytorch_tanh", "gelu_tanh"},
                                                                      {"gelu_python", "gelu"},
                                                                      {"swish", "silu"}};

}  // namespace

std::span<const Activation> activations() { return kActivations; }

const Activation* find_activation(std::string_view name) {
  for (const auto& [other, own] : kOtherNames) {
    if (name == other) name = own;
  }
  const auto* found = std::ranges::find(kActivations, name, &Activation::name);
  return found == std::end(kActivations) ? nullptr : found;
}

std::vector<std::string_view> activation_names() {
  std::vector<std::string_view> names;
  for (const Activation& activation : kActivations) names.push_back(activation.name);
  for (const auto& [other, own] : kOtherNames) names.push_back(other);
  return names;
}

Value gelu_tanh_formula(Value x) {
  constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * sigmoid(x * (kLinear + kLinear * 0.044715 * pow(x, 2)));
}

Value soft_capped(Value x, float cap) { return cap == 0 ? x : cap * tanh(x / cap); }

}  // namespace whelp
