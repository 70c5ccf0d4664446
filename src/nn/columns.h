#pragma once

#include <utility>
#include <vector>

#include "graph/graph.h"

namespace whelp {

/// A matrix that may still be in several parts. So a reader that wants those parts, as attention wants q, k and v,
/// gets them without a copy, whether or not the pass stacked their matmuls.
class Columns {
 public:
  Columns() = default;
  Columns(Value whole) : whole_(whole) {}
  /// From left to right.
  explicit Columns(std::vector<Value> parts) : parts_(std::move(parts)) {}

  explicit operator bool() const { return whole_ || !parts_.empty(); }
  [[nodiscard]] bool is_whole() const { return parts_.empty(); }

  /// The first call joins the parts.
  Value whole();
  std::vector<Value> split(const std::vector<int64_t>& widths);
  Value slice(int64_t first, int64_t width);

 private:
  std::vector<Value> parts_;
  Value whole_;
};

}  // namespace whelp
