#pragma once

#include "graph/graph.h"

namespace whelp {

/// Drops each reshape whose result can lie in its input's memory; see ValueInfo::view_of. A copy stays where either is
/// added to in place, outlives the run, or is larger than `max_bytes` and so lies in pieces.
void make_views(Graph& graph, int64_t max_bytes);

}  // namespace whelp
