#pragma once

#include <vector>

#include "graph/graph.h"

// Gradient checkpointing. A block is what lies between one checkpoint and the next.

namespace whelp {

/// In the order in which they are computed.
std::vector<ValueId> checkpoints_of(const Graph& graph);

/// Trades time for memory: the backward pass computes again, from the nearest checkpoint, the forward values that it
/// needs of the first `blocks` blocks. What follows the last checkpoint is needed at once, and is kept, as is what one
/// block hands to a later one. Done after fusion, it repeats the very same kernels, so the results keep their bits.
void recompute_blocks(Graph& graph, int64_t blocks);

}  // namespace whelp
