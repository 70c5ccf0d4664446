#pragma once

#include <array>
#include <span>

// The inner loop of the search for scales.

namespace whelp {

/// A number for each of the groups of weights that are searched together, a lane for each.
using PerGroup = std::array<float, 16>;

/// Groups side by side: an element holds one weight of each.
struct Tile {
  std::span<const PerGroup> values, importance;
  /// Of the codes.
  float lowest, highest;
};

/// A group is rounded to step · code + offset.
struct GroupScales {
  PerGroup steps{}, offsets{};
};

/// In units, with each group's weighted squared error.
struct BestScales : GroupScales {
  PerGroup errors{};
};

/// Gives the groups that have less error with them the candidate's multiples of the units. Arithmetic bounds it. No
/// lane reads another and nothing is fused, so every chip gives the same bits.
void keep_if_better(const Tile& tile, const GroupScales& units, const GroupScales& candidate, BestScales& best);

}  // namespace whelp
