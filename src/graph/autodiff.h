#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"

namespace whelp {

/// Appends the backward pass of `output`, whose own gradient is `seed`, and returns a gradient for each of `sources`.
/// A variable's gradient is wide. Where `sums_so_far` is given, each gradient is added to its entry there.
std::vector<Value> differentiate(Value output, Value seed, std::span<const Value> sources,
                                 std::span<const Value> sums_so_far = {});

}  // namespace whelp
