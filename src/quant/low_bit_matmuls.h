#pragma once

#include "graph/graph.h"

namespace whelp {

/// Where a graph gets the codes of its low-bit matrices.
enum class CodeSource : uint8_t {
  /// It quantizes the master weights in each run, but for those of frozen matrices.
  weights,
  /// The variables below hold them packed, and the float matrices leave the graph.
  variables,
};

VariableName codes_name(const Parameter& matrix);
VariableName scales_name(const Parameter& matrix);

/// Rewrites a graph so that each matmul with a parameter that has a low-bit format is an integer matmul. If the graph
/// has its gradients, they pass straight through both roundings: their matmuls take the codes times their scales.
void use_low_bit_matmuls(Graph& graph, CodeSource source);

}  // namespace whelp
