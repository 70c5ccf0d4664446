#include "nn/parameters.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "graph/primitives.h"

namespace whelp {

Value learned_vector(const Scope& scope, int64_t width, Parameter::Init init) {
  const TensorType type{full_precision(scope.pass().precision), {width}};
  return scope.graph().parameter({scope.name(), type.shape, init}, type);
}

Value norm_gain(const Scope& scope, Value x, int64_t width, float offset, double factor) {
  const Value weight = learned_vector(scope / "weight", width, {1 - offset});
  Value gain = weight;
  if (offset == 0 && factor == 1) return gain;
  std::vector<Node>& nodes = scope.graph().nodes;
  const auto gives_x = [&](const Node& node) { return std::ranges::count(node.outputs, x.id()) > 0; };
  const auto place = std::ranges::find_if(nodes, gives_x) - nodes.begin();
  const auto end = std::ssize(nodes);
  if (offset != 0) gain = gain + offset;
  if (factor != 1) gain = gain * factor;
  // A norm that is fused with the sum before it runs in that sum's place, so the gain must be ready by then.
  std::rotate(nodes.begin() + place, nodes.begin() + end, nodes.end());
  std::ranges::find(scope.graph().parameters, weight.id(), &Parameter::value)->gain =
      Parameter::Gain{offset, static_cast<float>(factor), gain.id()};
  return gain;
}

Value padded_table(const Scope& scope, const Parameter& table) {
  const int64_t entries = table.shape[0];
  return scope.graph().parameter(
      table, {scope.pass().precision, {round_up(entries, entries > 1024 ? 128 : 16), table.shape[1]}});
}

}  // namespace whelp
