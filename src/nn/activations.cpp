#include "nn/activations.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"
#include "graph/functions.h"

namespace whelp {
namespace {

constexpr Activation kActivations[]{
    {"gelu_tanh", "GELU, approximated with tanh as in GPT-2", [](Value x) { return gelu(x); }},
    {"silu", "x * sigmoid(x)", [](Value) -> Value { fail("silu is only for a gate"); }},
};

constexpr std::pair<std::string_view, std::string_view> kOtherNames[]{
    {"gelu_new", "gelu_tanh"}, {"gelu_pytorch_tanh", "gelu_tanh"}, {"swish", "silu"}};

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

Value soft_capped(Value x, float cap) {
  if (cap != 0) fail("a soft cap needs tanh");
  return x;
}

}  // namespace whelp
