#include "graph/uses.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace whelp {

Uses::Uses(const Graph& graph)
    : definition(graph.values.size(), kBeforeStart),
      readers(graph.values.size()),
      is_result(graph.values.size()),
      is_replaced(graph.values.size()),
      end(static_cast<int>(graph.nodes.size())) {
  for (int index = 0; index < end; ++index) {
    record(graph.nodes[index], index);
    for (const ValueId id : graph.nodes[index].inputs) {
      if (id != kAbsent && graph.base_of(id) != id) readers[graph.base_of(id)].push_back(index);
    }
  }
  for (const auto& [name, id] : graph.outputs) is_result[id] = true;
  for (size_t id = 0; id < graph.values.size(); ++id) {
    if (const ValueId home = graph.values[id].home; home != kAbsent) is_result[id] = is_replaced[home] = true;
  }
}

void Uses::forget(const Node& node, int index) {
  for (const ValueId id : node.reads()) std::erase(readers[id], index);
}

void Uses::record(const Node& node, int index) {
  for (const ValueId id : node.reads()) readers[id].insert(std::ranges::upper_bound(readers[id], index), index);
  for (const ValueId id : node.outputs) {
    if (id != kAbsent) definition[id] = index;
  }
}

void Uses::add_value() {
  definition.push_back(kBeforeStart);
  readers.emplace_back();
  is_result.push_back(false);
  is_replaced.push_back(false);
}

int Uses::last(ValueId id) const {
  if (is_result[id]) return end;
  return readers[id].empty() ? definition[id] : readers[id].back();
}

bool is_added_to(const Graph& graph, const Uses& uses, ValueId id) {
  const auto adds_to_it = [&](int reader) { return std::ranges::count(graph.nodes[reader].addends, id) > 0; };
  return id != kAbsent && std::ranges::any_of(uses.readers[id], adds_to_it);
}

std::vector<bool> ending_in_a_variable(const Graph& graph) {
  std::vector<bool> ends(graph.values.size());
  for (const Node& node : std::views::reverse(graph.nodes)) {
    for (size_t slot = 0; slot < node.outputs.size(); ++slot) {
      const ValueId output = node.outputs[slot];
      if (output == kAbsent || (graph.values[output].home == kAbsent && !ends[output])) continue;
      ends[output] = true;
      if (node.addends[slot] != kAbsent) ends[node.addends[slot]] = true;
    }
  }
  return ends;
}

void prune(Graph& graph) {
  std::vector<bool> needed = Uses(graph).is_result;
  std::vector<Node> kept;
  for (Node& node : std::views::reverse(graph.nodes)) {
    const bool feeds = std::ranges::any_of(node.outputs, [&](ValueId id) { return id != kAbsent && needed[id]; });
    if (!feeds && !traits(node.op).mutates) continue;
    for (const ValueId id : node.reads()) needed[id] = true;
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
}

}  // namespace whelp
