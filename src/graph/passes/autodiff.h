#pragma once

#include <initializer_list>
#include <span>
#include <vector>

#include "graph/graph.h"

namespace whelp {

/// Appends the backward pass of `output`, whose own gradient is `seed`, and returns a gradient for each of `sources`.
/// A variable's gradient is f32. Where `sums_so_far` is given, each gradient is added to its entry there.
/// Nodes before `first_node` are left out, as if the values that they compute were inputs.
std::vector<Value> differentiate(Value output, Value seed, std::span<const Value> sources,
                                 std::span<const Value> sums_so_far = {}, size_t first_node = 0);

/// A value, and its own gradient.
struct Seeded {
  Value output, seed;
};
/// Likewise for several outputs at once, of which none depends on another. Absent ones are left out.
std::vector<Value> differentiate(std::initializer_list<Seeded> outputs, std::span<const Value> sources,
                                 std::span<const Value> sums_so_far = {}, size_t first_node = 0);

}  // namespace whelp
