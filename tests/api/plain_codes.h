#pragma once

#include "api/on_every_device.h"
#include "whelp/low_bit.h"

// Codes on the host, where plain loops can check the low-bit functions.

namespace whelp::testing {

inline int64_t count_of(const Shape& shape) { return TensorType{.shape = shape}.elements(); }

/// In the order of the tensor, with their offset added. It also checks the shape of the codes, and their padding.
inline std::vector<int> codes_in(const Quantized& x) {
  std::vector<int> codes;
  if (x.codes.type() == ElementType::i8) {
    EXPECT_EQ(x.codes.shape().back(), x.columns);
    for (const int8_t code : x.codes.read<int8_t>()) codes.push_back(code + x.offset);
    return codes;
  }
  const int64_t words_per_row = (x.columns + 3) / 4;
  EXPECT_EQ(x.codes.shape().back(), words_per_row);
  const std::vector<int32_t> words = x.codes.read<int32_t>();
  for (int64_t i = 0; i < 4 * std::ssize(words); ++i) {
    const auto code = static_cast<int8_t>(words[i / 4] >> (i % 4 * 8));
    if (i % (4 * words_per_row) < x.columns) {
      codes.push_back(code + x.offset);
    } else {
      EXPECT_EQ(code, 0) << "padding";
    }
  }
  return codes;
}

/// The index of a row's scale among `count`, in a tensor [B, H, T, ...] with one for all, for each token, or each row.
inline int64_t scale_index(int64_t count, const Shape& shape, int64_t row) {
  if (count == 1) return 0;
  return count == count_of(shape) / shape.back() ? row : row / (shape[1] * shape[2]) * shape[2] + row % shape[2];
}

}  // namespace whelp::testing
