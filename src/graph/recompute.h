#pragma once

#include "graph/graph.h"

namespace whelp {

/// Trades time for memory: the backward pass computes again, from the nearest landmark, the forward values that it
/// needs. What follows the last landmark is needed at once, and is kept. Done after fusion, it repeats the very same
/// kernels, so the results keep their bits.
void recompute_between_landmarks(Graph& graph);

}  // namespace whelp
