#pragma once

#include "graph/ops/traits.h"

// Operations that compute nothing, and say when and where the others' values are.

namespace whelp::op {

/// Begins a stage: nodes that the host runs together. No back end sees it.
struct NextStage {
  static constexpr Traits kTraits{.name = "next_stage", .mutates = true};
  /// The host may run it any number of times, or not at all. So all that later stages read of it is added in place to
  /// what an earlier stage has made.
  bool repeats = false;
};

/// x, a variable of Role::offloaded → nothing. Begins to copy x there. Later nodes run meanwhile.
struct StartOffload {
  static constexpr Traits kTraits{.name = "start_offload", .mutates = true};
};

/// a variable of Role::offloaded → its contents, which nothing may read before an AwaitCopies
struct StartReload {
  static constexpr Traits kTraits{.name = "start_reload", .mutates = true};
};

/// values… → nothing. Waits for every copy that has begun in its stage. The values are those that are being copied.
struct AwaitCopies {
  static constexpr Traits kTraits{.name = "await_copies", .mutates = true};
};

}  // namespace whelp::op
