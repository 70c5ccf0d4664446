#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"

namespace whelp {

/// Ends a graph with the sums of stored values over the ranks, in buckets of at least `bucket_bytes` but for the last.
/// Values that are computed at about the same time share a bucket.
void add_reductions(std::span<const Value> stored, int64_t bucket_bytes);

/// Takes those nodes off the graph's end, so that they are in no other pass's way.
std::vector<Node> detach_reductions(Graph& graph);

/// Puts them back. Each bucket starts right after the last node that writes or reads it, but not before the last
/// stage, and all finish at the end.
void place_reductions(Graph& graph, std::vector<Node> reductions);

}  // namespace whelp
