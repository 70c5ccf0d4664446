#include "graph/passes/stages.h"

#include <utility>

namespace whelp {

std::vector<Stage> take_stages(Graph& graph) {
  std::vector<Stage> stages(1);
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (const auto* next = node.op.as<op::NextStage>()) {
      stages.push_back({stages.back().end, stages.back().end, next->repeats});
    } else {
      graph.nodes.push_back(std::move(node));
      ++stages.back().end;
    }
  }
  return stages;
}

}  // namespace whelp
