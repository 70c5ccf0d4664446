#pragma once

#include <vector>

#include "graph/graph.h"
#include "graph/uses.h"

namespace whelp {

/// For each value, the value whose memory it is computed in: itself, one that it overwrites or is added to, or the
/// variable in which it ends up stored. Throws if a store would destroy something that is still to be read.
std::vector<ValueId> find_owners(const Graph& graph, const Uses& uses);

}  // namespace whelp
