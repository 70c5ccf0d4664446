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

/// Each group's weighted squared error, if it is rounded to step · code + offset. Arithmetic bounds it. No lane reads
/// another and nothing is fused, so every chip gives the same bits.
PerGroup rounding_error(const Tile& tile, const PerGroup& steps, const PerGroup& offsets);

}  // namespace whelp
