#pragma once

#include <string>
#include <utility>

#include "graph/graph.h"

// What LoRA and trainable tokens share: both add terms to a finished forward pass.

namespace whelp {

/// Its name without ".weight", which experts' matrices do not have.
inline std::string module_of(const Parameter& matrix) {
  return matrix.experts.parts.empty() ? matrix.name.substr(0, matrix.name.rfind('.')) : matrix.name;
}

/// Adds a term to the result of each node for which `term_of` builds one.
template <typename TermOf>
void add_terms(Graph& graph, TermOf term_of) {
  // The builders append to the graph, so it is emptied and filled again.
  for (const Node& node : std::exchange(graph.nodes, {})) {
    const size_t index = graph.nodes.size();
    graph.nodes.push_back(node);
    const Value term = term_of(node);
    if (!term) continue;
    const Value plain = graph.declare(term.type());
    graph.nodes[index].outputs[0] = plain.id();
    graph.append(op::Add{}, {plain, term}, {graph[node.outputs[0]]});
  }
}

}  // namespace whelp
