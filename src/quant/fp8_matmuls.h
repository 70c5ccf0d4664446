#pragma once

#include "graph/graph.h"

namespace whelp {

/// Rewrites a graph that has its gradients, so that the matmuls with hidden matrices, and those that give their
/// gradients, are in fp8: weights and activations in e4m3, gradients in e5m2. A graph that begins a step first moves
/// the scales on. Frozen matrices that are kept in fp8 are used as they are. Refuses matrices that the hardware cannot
/// take.
void use_fp8_matmuls(Graph& graph, bool begins_step);

}  // namespace whelp
