#include "backends/webgpu/runtime/windows.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"

namespace whelp::webgpu {
namespace {

constexpr int64_t kElementsPerWorkgroup = 4096;
/// Only the latest groups take more items, so that time stays linear when every tensor has a buffer of its own.
constexpr int64_t kOpenGroups = 64;
/// The start of an absent tensor, as in the shader.
constexpr uint32_t kNowhere = 0xffffffff;

bool overlap(const Slice& a, const Slice& b) {
  return a.address.buffer == b.address.buffer && a.address.offset < b.end() && b.address.offset < a.end();
}

/// Widens the windows over the slices, unless one would pass a limit, or meet another or a range that is bound beside
/// them.
bool try_to_widen(std::vector<Slice>& windows, std::span<const Slice> slices, const Limits& limits,
                  std::vector<Slice> bound) {
  std::vector<Slice> widened = windows;
  for (size_t i = 0; i < widened.size(); ++i) {
    Slice& window = widened[i];
    if (const Slice slice = slices[i].aligned()) {
      if (!window) window = slice;
      if (slice.address.buffer != window.address.buffer || slice.dtype != window.dtype) return false;
      const int64_t end = std::max(window.end(), slice.end());
      window.address.offset = std::min(window.address.offset, slice.address.offset);
      window.bytes = end - window.address.offset;
    }
    if (window.bytes > limits.binding_bytes ||
        std::ranges::any_of(bound, [&](const Slice& other) { return overlap(window, other); })) {
      return false;
    }
    bound.push_back(window);
  }
  windows = widened;
  return true;
}

}  // namespace

void Worklist::add(std::span<const Cursor> cursors, int64_t count, float weight_decay) {
  int64_t workgroup = workgroups();
  for (int64_t done = 0; done < count; done += items_.back().count) {
    Item item{{}, count - done, weight_decay, parts(), workgroup};
    for (const auto& [tensor, first] : cursors) {
      if (tensor) item.count = std::min(item.count, left_in_piece(tensor, first + done));
    }
    for (const auto& [tensor, first] : cursors) {
      item.slices.push_back(Run{first + done, item.count, tensor.elements()}.of(tensor));
    }
    workgroup += ceil_div(item.count, kElementsPerWorkgroup);
    items_.push_back(std::move(item));
  }
  part_starts_.push_back(workgroup);
}

void Worklist::lower(Lowering& out, const Kernel& common) const {
  struct Group {
    std::vector<Slice> windows;
    std::vector<const Item*> items;
  };
  std::vector<Slice> bound;
  bound.reserve(common.buffers.size());
  for (const auto& [name, slice] : common.buffers) bound.push_back(slice);
  std::vector<Group> groups;
  for (const Item& item : items_) {
    const auto takes = [&](Group& group) { return try_to_widen(group.windows, item.slices, out.limits, bound); };
    auto group = std::find_if(groups.end() - std::min<int64_t>(std::ssize(groups), kOpenGroups), groups.end(), takes);
    if (group == groups.end()) {
      group = groups.insert(groups.end(), {item.slices, {}});
      for (Slice& window : group->windows) window = window.aligned();
    }
    group->items.push_back(&item);
  }

  for (const auto& [windows, items] : groups) {
    Kernel& kernel = out.kernels.emplace_back(common);
    kernel.constants["WINDOWS"] = windows.size();
    kernel.workgroups = 0;
    for (size_t i = 0; i < windows.size(); ++i) kernel.buffers[names_[i]] = windows[i];
    for (const Item* item : items) {
      for (int64_t first = 0; first < item->count; first += kElementsPerWorkgroup, ++kernel.workgroups) {
        kernel.table.push_back(std::min(kElementsPerWorkgroup, item->count - first));
        kernel.table.push_back(std::bit_cast<uint32_t>(item->weight_decay));
        kernel.table.push_back(item->part);
        kernel.table.push_back(item->first_workgroup + first / kElementsPerWorkgroup);
        for (size_t i = 0; i < windows.size(); ++i) {
          const Slice& slice = item->slices[i];
          const int64_t offset = slice.address.offset - windows[i].address.offset;
          kernel.table.push_back(slice ? offset / size_of(slice.dtype) + first : kNowhere);
        }
      }
    }
  }
}

}  // namespace whelp::webgpu
