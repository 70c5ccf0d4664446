#include "graph/passes/aliasing.h"

#include <numeric>

#include "core/error.h"

namespace whelp {
namespace {

/// The value that a node may destroy in writing an output.
ValueId overwritable(const Node& node, size_t slot) {
  if (node.addends[slot] != kAbsent) return node.addends[slot];
  const int input = traits(node.op).reuses_input;
  return slot == 0 && input >= 0 ? node.inputs[input] : kAbsent;
}

template <typename Visitor>
void for_each_output(const Graph& graph, Visitor visitor) {
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    for (size_t slot = 0; slot < node.outputs.size(); ++slot) {
      if (node.outputs[slot] != kAbsent) visitor(node, index, slot);
    }
  }
}

void check_no_live_value_is_overwritten(const Graph& graph, const Uses& uses, const std::vector<ValueId>& owners) {
  std::vector<ValueId> occupants(owners.size());
  std::iota(occupants.begin(), occupants.end(), 0);
  for_each_output(graph, [&](const Node& node, int index, size_t slot) {
    const ValueId output = node.outputs[slot];
    ValueId& occupant = occupants[owners[output]];
    const int needed_until = occupant == output ? Uses::kBeforeStart : uses.last(occupant);
    const ValueId old = overwritable(node, slot);
    if (needed_until > index || (needed_until == index && (old == kAbsent || graph.base_of(old) != occupant))) {
      fail("{} would overwrite a variable's {} while it is still needed", traits(node.op).name,
           graph.values[occupant].type);
    }
    occupant = output;
  });
}

}  // namespace

std::vector<ValueId> find_owners(const Graph& graph, const Uses& uses) {
  std::vector<ValueId> owners(graph.values.size());
  std::iota(owners.begin(), owners.end(), 0);
  std::vector<ValueId> homes = owners;
  const std::vector<bool> is_stored = ending_in_a_variable(graph);

  for_each_output(graph, [&](const Node& node, int index, size_t slot) {
    const ValueId output = node.outputs[slot];
    const ValueInfo& info = graph.values[output];
    const ValueId old = overwritable(node, slot);
    const bool added = node.addends[slot] != kAbsent;
    const ValueId base = old == kAbsent ? kAbsent : graph.base_of(old);
    if (added || (old != kAbsent && uses.last(base) == index && graph.values[owners[base]].origin == Origin::node &&
                  graph.values[old].type == info.type && !is_stored[output])) {
      owners[output] = owners[base];
    }
    if (info.home == kAbsent) return;
    if (graph.values[owners[output]].origin == Origin::variable && owners[output] != info.home) {
      fail("{} adds to one variable, but its result is stored in another", traits(node.op).name);
    }
    homes[owners[output]] = info.home;
  });

  for (ValueId& owner : owners) owner = homes[owner];
  for (ValueId id = 0; id < std::ssize(owners); ++id) owners[id] = owners[graph.base_of(id)];
  check_no_live_value_is_overwritten(graph, uses, owners);
  return owners;
}

}  // namespace whelp
