#include "graph/passes/autodiff.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "core/error.h"
#include "graph/rules/rules.h"

namespace whelp {
namespace {

std::string describe_source(const Graph& graph, Value source) {
  const auto parameter = std::ranges::find(graph.parameters, graph.parts_of(source.id()).front(), &Parameter::value);
  return parameter == graph.parameters.end() ? fmt::format("a source of {}", source.type())
                                             : fmt::format("the parameter '{}'", parameter->name);
}

/// For each value: whether it depends on one of the sources.
std::vector<bool> downstream_of(const Graph& graph, std::span<const Value> sources) {
  std::vector<bool> reached(graph.values.size());
  for (const Value& source : sources) reached[source.id()] = true;
  for (const Node& node : graph.nodes) {
    if (std::ranges::none_of(node.reads(), [&](ValueId id) { return reached[id]; })) continue;
    for (const ValueId id : node.outputs) {
      if (id != kAbsent) reached[id] = true;
    }
  }
  return reached;
}

void apply_rule(const Operation& operation, Backward& node) {
  operation.visit([&](const auto& kind) {
    if constexpr (requires { gradient_rule(kind, node); }) {
      gradient_rule(kind, node);
    } else {
      fail("{} has no gradient", kind.kTraits.name);
    }
  });
}

}  // namespace

std::vector<Value> differentiate(Value output, Value seed, std::span<const Value> sources,
                                 std::span<const Value> sums_so_far, size_t first_node) {
  return differentiate({Seeded{output, seed}}, sources, sums_so_far, first_node);
}

std::vector<Value> differentiate(std::initializer_list<Seeded> outputs, std::span<const Value> sources,
                                 std::span<const Value> sums_so_far, size_t first_node) {
  Graph& graph = outputs.begin()->output.graph();
  const std::vector<bool> wanted = downstream_of(graph, sources);
  const std::vector<Node> forward(graph.nodes.begin() + first_node, graph.nodes.end());

  std::vector<Value> gradients(graph.values.size());
  for (size_t i = 0; i < sums_so_far.size(); ++i) gradients[sources[i].id()] = sums_so_far[i];
  for (const auto& [output, seed] : outputs) {
    if (!output) continue;
    if (seed.type() != output.type()) fail("a seed of {} cannot be the gradient of {}", seed.type(), output.type());
    if (wanted[output.id()]) gradients[output.id()] = seed;
  }

  const auto has_gradient = [&](ValueId id) { return id != kAbsent && static_cast<bool>(gradients[id]); };
  for (const Node& node : std::views::reverse(forward)) {
    if (std::ranges::none_of(node.outputs, has_gradient)) continue;
    // The node that computes a source.
    if (std::ranges::none_of(node.reads(), [&](ValueId id) { return wanted[id]; })) continue;
    if (!traits(node.op).gradient_outputs && std::ranges::any_of(node.outputs | std::views::drop(1), has_gradient)) {
      fail("only the first output of {} has a gradient", traits(node.op).name);
    }
    Backward backward(graph, node, wanted, gradients);
    apply_rule(node.op, backward);
  }

  std::vector<Value> result;
  std::set<ValueId> given;
  for (const Value& source : sources) {
    if (!gradients[source.id()]) fail("no gradient reaches {}", describe_source(graph, source));
    // The terms of a sum get the same value, but a value can be stored in only one variable.
    const Value gradient = gradients[source.id()];
    result.push_back(given.insert(gradient.id()).second ? gradient : emit(op::Cast{}, {gradient}, gradient.type()));
  }
  for (size_t i = first_node + forward.size(); i < graph.nodes.size(); ++i) graph.nodes[i].backward = true;
  return result;
}

}  // namespace whelp
