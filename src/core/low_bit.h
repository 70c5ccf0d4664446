#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/low_bit_format.h"

// The definition of the codes whose scales lie apart from them. It is in f32, so that all devices round alike.

namespace whelp {

constexpr float kLeastScale = 1e-8F;
constexpr float kLeastBitNetMagnitude = 1e-5F;

/// The codes of activations: from −qmax, or from 0, to qmax.
struct CodeRange {
  int qmax = 127;
  bool positive_only = false;
  /// BitNet's rule, as transformers has it: halves round to even, and a scale is for kLeastBitNetMagnitude or more.
  bool as_in_bitnet = false;

  [[nodiscard]] constexpr int lowest() const { return positive_only ? 0 : -qmax; }
  /// Codes that do not fit an i8 are stored less this.
  [[nodiscard]] constexpr int offset() const { return qmax > 127 ? 128 : 0; }
  [[nodiscard]] constexpr float least_scale() const {
    return as_in_bitnet ? kLeastBitNetMagnitude / static_cast<float>(qmax) : kLeastScale;
  }
  [[nodiscard]] constexpr float scale_for(float largest_magnitude) const {
    const float scale = largest_magnitude / static_cast<float>(qmax);
    return scale < least_scale() ? least_scale() : scale;
  }
  auto operator<=>(const CodeRange&) const = default;
};

/// Halves round away from zero, except in BitNet. A scale that is not positive gives 0, and so does a NaN.
inline int code_of(float x, float scale, CodeRange range) {
  const float steps = range.as_in_bitnet ? std::nearbyint(x / scale) : std::round(x / scale);
  if (!(scale > 0) || std::isnan(steps)) return 0;
  return static_cast<int>(std::clamp(steps, static_cast<float>(range.lowest()), static_cast<float>(range.qmax)));
}

/// `bitnet` is ternary by BitNet's rule.
enum class WeightFormat : uint8_t { floats, int8, ternary, binary, bitnet };

constexpr int bits_of(WeightFormat format) {
  return format == WeightFormat::int8 ? 8 : format == WeightFormat::binary ? 1 : 2;
}

constexpr CodeRange range_of(WeightFormat format) {
  return {.qmax = format == WeightFormat::int8 ? 127 : 1, .as_in_bitnet = format == WeightFormat::bitnet};
}

/// Of a matrix, from the largest and the mean of its magnitudes.
constexpr float weight_scale(WeightFormat format, float largest, float mean) {
  return range_of(format).scale_for(format == WeightFormat::int8 ? largest : mean);
}

inline int weight_code(WeightFormat format, float weight, float scale) {
  if (format == WeightFormat::binary) return weight < 0 ? -1 : 1;
  return code_of(weight, scale, range_of(format));
}

/// A packed row is whole 32-bit words, filled up with bits of 0.
constexpr int64_t packed_row_bytes(int64_t columns, int bits) { return packed_format(bits).row_bytes(columns); }

/// A row's first code is in the lowest bits of its first byte. 8 bits hold the code itself, 2 bits the code + 1, and 1
/// bit is set for 1 and clear for −1.
constexpr int packed_code(const uint8_t* row, int64_t column, int bits) {
  const int field = row[column * bits / 8] >> (column * bits % 8) & ((1 << bits) - 1);
  return bits == 8 ? static_cast<int8_t>(field) : bits == 2 ? field - 1 : 2 * field - 1;
}

/// The row's bits start as 0.
constexpr void pack_code(uint8_t* row, int64_t column, int bits, int code) {
  const int field = bits == 8 ? code & 0xff : bits == 2 ? code + 1 : (code + 1) / 2;
  row[column * bits / 8] |= static_cast<uint8_t>(field << (column * bits % 8));
}

}  // namespace whelp
