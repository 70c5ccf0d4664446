#include "graph/passes/views.h"

#include <utility>

#include "graph/uses.h"

namespace whelp {

void make_views(Graph& graph, int64_t max_bytes) {
  std::vector<bool> needs_own_memory = Uses(graph).is_result;
  for (const Node& node : graph.nodes) {
    for (const ValueId addend : node.addends) {
      if (addend != kAbsent) needs_own_memory[addend] = true;
    }
  }
  const auto becomes_a_view = [&](const Node& node) {
    if (!node.op.is<op::Cast>() || needs_own_memory[node.inputs[0]] || needs_own_memory[node.outputs[0]]) return false;
    const ValueInfo& x = graph.values[node.inputs[0]];
    return x.origin == Origin::node && x.type.dtype == graph.values[node.outputs[0]].type.dtype &&
           x.type.bytes() <= max_bytes;
  };
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (becomes_a_view(node)) {
      graph.values[node.outputs[0]].view_of = graph.base_of(node.inputs[0]);
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
}

}  // namespace whelp
