#include "graph/memory_planner.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "core/arithmetic.h"
#include "core/error.h"

namespace whelp {
namespace {

struct Tenant {
  int64_t offset;
  Lifetime lifetime;
};

void check_fits(int64_t bytes, const LayoutLimits& limits) {
  if (bytes > limits.max_buffer_bytes) {
    fail("a tensor of {} bytes is larger than the device's largest buffer, {} bytes", bytes, limits.max_buffer_bytes);
  }
}

/// `tenants` are sorted by offset.
std::optional<int64_t> find_room(const std::vector<Tenant>& tenants, const Lifetime& wanted, int64_t capacity) {
  std::optional<int64_t> best;
  int64_t best_gap = std::numeric_limits<int64_t>::max();
  int64_t free_from = 0;
  for (const auto& [offset, other] : tenants) {
    if (other.last < wanted.first || wanted.last < other.first) continue;
    if (const int64_t gap = offset - free_from; gap >= wanted.bytes && gap < best_gap) {
      best = free_from;
      best_gap = gap;
    }
    free_from = std::max(free_from, round_up(offset + other.bytes, kTensorAlignment));
  }
  if (!best && wanted.bytes <= capacity - free_from) return free_from;
  return best;
}

}  // namespace

int64_t Layout::total_bytes() const { return std::reduce(buffer_bytes.begin(), buffer_bytes.end()); }

Layout plan_memory(std::span<const Lifetime> lifetimes, const LayoutLimits& limits) {
  std::vector<size_t> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](size_t index) { return lifetimes[index].bytes; });

  Layout layout{.placements = std::vector<Placement>(lifetimes.size())};
  std::vector<std::vector<Tenant>> buffers;
  for (const size_t index : order) {
    const Lifetime& lifetime = lifetimes[index];
    check_fits(lifetime.bytes, limits);
    size_t buffer = limits.isolate ? buffers.size() : 0;
    std::optional<int64_t> offset;
    for (; buffer < buffers.size(); ++buffer) {
      offset = find_room(buffers[buffer], lifetime, limits.max_buffer_bytes);
      if (offset) break;
    }
    if (!offset) {
      buffers.emplace_back();
      layout.buffer_bytes.push_back(0);
      offset = 0;
    }
    std::vector<Tenant>& tenants = buffers[buffer];
    tenants.insert(std::ranges::upper_bound(tenants, *offset, {}, &Tenant::offset), {*offset, lifetime});
    layout.buffer_bytes[buffer] = std::max(layout.buffer_bytes[buffer], *offset + lifetime.bytes);
    layout.placements[index] = {static_cast<int>(buffer), *offset};
  }
  return layout;
}

Layout pack_memory(std::span<const int64_t> sizes, const LayoutLimits& limits) {
  Layout layout;
  for (const int64_t bytes : sizes) {
    check_fits(bytes, limits);
    std::vector<int64_t>& buffers = layout.buffer_bytes;
    if (buffers.empty() || limits.isolate ||
        bytes > limits.max_buffer_bytes - round_up(buffers.back(), kTensorAlignment)) {
      buffers.push_back(0);
    }
    const int64_t offset = round_up(buffers.back(), kTensorAlignment);
    layout.placements.push_back({static_cast<int>(buffers.size() - 1), offset});
    buffers.back() = offset + bytes;
  }
  return layout;
}

}  // namespace whelp
