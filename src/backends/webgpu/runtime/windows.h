#pragma once

#include "backends/webgpu/runtime/lowering.h"

// A shader can bind only a few ranges, so tensors that lie side by side, as variables do, are bound together through
// windows that span them all. A table then tells each workgroup its place in each window; see shaders/windows.wgsl.

namespace whelp::webgpu {

/// The work of an operation on many tensors, cut into items that each lie within one piece of all their tensors.
class Worklist {
 public:
  /// A tensor, from one of its elements on. It may be absent.
  struct Cursor {
    const Operand& tensor;
    int64_t first = 0;
  };

  /// The shaders' names for the windows.
  explicit Worklist(std::vector<std::string> names) : names_(std::move(names)) {}

  /// Adds a part: `count` elements from a cursor for each window.
  void add(std::span<const Cursor> cursors, int64_t count, float weight_decay = 0);

  /// Workgroups are numbered through all kernels, part after part. These are each part's first, and then the total.
  [[nodiscard]] const std::vector<uint32_t>& part_starts() const { return part_starts_; }
  [[nodiscard]] int64_t parts() const { return std::ssize(part_starts_) - 1; }
  [[nodiscard]] int64_t workgroups() const { return part_starts_.back(); }

  /// Appends as few copies of `common` as cover the work, each with its windows and its table.
  void lower(Lowering& out, const Kernel& common) const;

 private:
  struct Item {
    std::vector<Slice> slices;
    int64_t count;
    float weight_decay;
    int64_t part;
    int64_t first_workgroup;
  };

  std::vector<std::string> names_;
  std::vector<Item> items_;
  std::vector<uint32_t> part_starts_{0};
};

}  // namespace whelp::webgpu
