#include "graph/passes/views.h"

#include "graph/uses.h"

namespace whelp {

void make_views(Graph& graph, int64_t max_bytes) {
  const Uses uses(graph);
  const auto can_share = [&](ValueId id) { return !uses.is_result[id] && !is_added_to(graph, uses, id); };
  for (const Node& node : graph.nodes) {
    if (!node.op.is<op::Cast>() || !can_share(node.inputs[0]) || !can_share(node.outputs[0])) continue;
    const ValueInfo& x = graph.values[node.inputs[0]];
    ValueInfo& y = graph.values[node.outputs[0]];
    if (x.origin == Origin::node && x.type.dtype == y.type.dtype && x.type.bytes() <= max_bytes) {
      y.view_of = graph.base_of(node.inputs[0]);
    }
  }
  std::erase_if(graph.nodes, [&](const Node& node) {
    return node.op.is<op::Cast>() && graph.values[node.outputs[0]].view_of != kAbsent;
  });
}

}  // namespace whelp
