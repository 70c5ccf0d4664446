#pragma once

#include <vector>

#include "graph/graph.h"

namespace whelp {

/// Where each value of a graph is defined and read, by the index of the node.
struct Uses {
  static constexpr int kBeforeStart = -1;

  explicit Uses(const Graph& graph);

  /// Keep the record true while a node is replaced.
  void forget(const Node& node, int index);
  void record(const Node& node, int index);
  void add_value();

  /// The last node that needs the value; one past the end for a result.
  [[nodiscard]] int last(ValueId id) const;

  std::vector<int> definition;
  std::vector<std::vector<int>> readers;  // in order, once for each time that a node reads it or a view of it
  std::vector<bool> is_result;            // an output of the graph, or stored in a variable
  std::vector<bool> is_replaced;          // a variable in which a value is stored
  int end;
};

/// Whether a node adds to the value in place, after which it is gone.
bool is_added_to(const Graph& graph, const Uses& uses, ValueId id);

/// For each value: whether it is stored, or is added to until it is. Such a value lies in its variable from the start.
std::vector<bool> ending_in_a_variable(const Graph& graph);

/// Drops the nodes that no result and no mutation depends on.
void prune(Graph& graph);

}  // namespace whelp
