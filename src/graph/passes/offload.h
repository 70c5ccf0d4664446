#pragma once

#include "graph/graph.h"

namespace whelp {

/// Lets the checkpoints that begin the first `blocks` blocks wait for the backward pass in the host's memory. Each
/// leaves while its block runs forward, and returns while the block after it runs backward. The last of them has no
/// time for that, and stays.
void offload_checkpoints(Graph& graph, int64_t blocks);

}  // namespace whelp
