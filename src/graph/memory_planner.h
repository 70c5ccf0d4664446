#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

namespace whelp {

/// Memory that is in use from step `first` to step `last`, both included.
struct Lifetime {
  int64_t bytes = 0;
  int first = 0;
  int last = 0;
};

struct Placement {
  int buffer = 0;
  int64_t offset = 0;
};

struct Layout {
  std::vector<int64_t> buffer_bytes;
  std::vector<Placement> placements;  // one for each lifetime

  [[nodiscard]] int64_t total_bytes() const;
};

struct LayoutLimits {
  int64_t max_buffer_bytes = std::numeric_limits<int64_t>::max();
  /// A buffer for each lifetime, so that memory checkers see where every tensor ends.
  bool isolate = false;
};

/// Every placement starts at a multiple of this.
constexpr int64_t kTensorAlignment = 256;

/// Places the largest first, each in the tightest gap among those that are alive at the same time.
Layout plan_memory(std::span<const Lifetime> lifetimes, const LayoutLimits& limits);

/// Places tensors that are all alive together, in order.
Layout pack_memory(std::span<const int64_t> sizes, const LayoutLimits& limits);

}  // namespace whelp
