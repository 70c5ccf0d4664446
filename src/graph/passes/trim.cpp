#include "graph/passes/trim.h"

#include "graph/uses.h"

namespace whelp {

void trim(Graph& graph) {
  prune(graph);
  const Uses uses(graph);
  const auto is_unused = [&](ValueId id) { return uses.readers[id].empty() && !uses.is_replaced[id]; };
  std::erase_if(graph.variables, [&](const auto& variable) { return is_unused(variable.second); });
  std::erase_if(graph.parameters, [&](const Parameter& parameter) { return is_unused(parameter.value); });
}

}  // namespace whelp
