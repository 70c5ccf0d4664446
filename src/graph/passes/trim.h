#pragma once

#include "graph/graph.h"

namespace whelp {

/// Prunes a graph that has no stacks, and forgets the variables and parameters that it then leaves alone. So a part of
/// a model needs only its own weights.
void trim(Graph& graph);

}  // namespace whelp
