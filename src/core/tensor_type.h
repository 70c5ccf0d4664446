#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace whelp {

/// Sizes from the outermost dimension to the innermost. Tensors are dense.
using Shape = std::vector<int64_t>;

struct TensorType {
  DType dtype = DType::f32;
  Shape shape;

  [[nodiscard]] int64_t elements() const { return rows() * columns(); }
  [[nodiscard]] int64_t bytes() const { return bytes_of(dtype, elements()); }

  /// Any tensor can be seen as a matrix: the last dimension against all the others.
  [[nodiscard]] int64_t columns() const { return shape.empty() ? 1 : shape.back(); }
  [[nodiscard]] int64_t rows() const;
  [[nodiscard]] int64_t row_bytes() const { return bytes_of(dtype, columns()); }

  bool operator==(const TensorType&) const = default;
};

/// As in "bf16[64, 384]".
std::string format_as(const TensorType& type);

}  // namespace whelp
