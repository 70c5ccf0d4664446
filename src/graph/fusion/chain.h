#pragma once

#include <optional>
#include <span>
#include <vector>

#include "graph/uses.h"

namespace whelp::fusion {

/// What a node computes if it works element by element: a Primitive, or a sum or a cast seen as one.
std::optional<op::Primitive> as_primitive(const Graph& graph, const Node& node);

/// Such nodes, in order and with results of one shape, on their way to becoming one kernel.
struct Chain {
  /// A value that goes into an output of the graph, or into a part of a Concat's.
  struct Store {
    ValueId value;
    ValueId output;
    int64_t first_column = 0;
  };

  /// The results that something else needs are stored as they are, but for the reads of the node `concat`.
  Chain(const Graph& graph, const Uses& uses, std::span<const int> members, std::optional<int> concat = {});

  /// Whether it stays within Formula::kMostOperands.
  [[nodiscard]] bool fits(const Graph& graph) const;

  std::vector<int> nodes;
  std::vector<Store> stores;
};

/// One node, with a formula for each chain, that takes the place of the node at `index`.
Node elementwise_node(const Graph& graph, const Uses& uses, std::span<const Chain> chains, int index);

}  // namespace whelp::fusion
