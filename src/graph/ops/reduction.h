#pragma once

#include "graph/ops/traits.h"

// Sums over the devices of several processes; see Device::link. Every rank runs the same ones in the same order. Their
// inputs are f32 tensors that lie in variables, and they have no outputs.

namespace whelp::op {

/// Begins to replace each input by its sum over the ranks. Later nodes run meanwhile, and must leave the inputs alone.
struct StartReduction {
  static constexpr Traits kTraits{.name = "start_reduction", .mutates = true};
};

/// Waits for every reduction that has begun. Its inputs are all of theirs.
struct FinishReductions {
  static constexpr Traits kTraits{.name = "finish_reductions", .mutates = true};
};

}  // namespace whelp::op
