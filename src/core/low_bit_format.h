#pragma once

#include <cstdint>

namespace whelp {

/// How a row of low-bit weights lies in memory: as blocks of one size. A weight is scale · code + offset.
struct LowBitLayout {
  /// Not a string_view: nvcc silently drops a kernel's code that takes the length of a literal.
  const char* name = "";
  /// Of a code.
  int bits = 8;
  /// The weights in a block.
  int block = 1;
  int block_bytes = 1;
  /// So many neighbours share a scale and an offset, which their block holds. If it is 0, a block is only codes, and
  /// the scales are a tensor of their own, with one for each row or for each matrix.
  int group = 0;
  bool has_offsets = false;

  [[nodiscard]] constexpr int64_t row_bytes(int64_t columns) const {
    return (columns + block - 1) / block * block_bytes;
  }
  [[nodiscard]] constexpr double bits_per_weight() const { return 8.0 * block_bytes / block; }
};

/// Of int8 rows, and of the matrices of BDH and BitNet: 32-bit words of codes; see core/low_bit.h.
constexpr LowBitLayout packed_format(int bits) {
  return {bits == 8 ? "int8" : bits == 2 ? "ternary" : "binary", bits, 32 / bits, 4};
}

}  // namespace whelp
