#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

// Floats narrower than f32, as they are stored. Each rounds to nearest, ties to even, and NaN stays NaN.

namespace whelp {

struct Bf16 {
  static constexpr Bf16 from(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    if ((wide & 0x7fffffffU) > 0x7f800000U) return {static_cast<uint16_t>((wide >> 16) | 0x40U)};
    return {static_cast<uint16_t>((wide + 0x7fffU + ((wide >> 16) & 1U)) >> 16)};
  }
  [[nodiscard]] constexpr float value() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

/// `kLargest` is the code of the largest finite value. What is beyond it saturates, or else becomes an infinity.
template <typename Bits, int kMantissa, uint32_t kLargest, bool kSaturates>
struct SmallFloat {
  static constexpr SmallFloat from(float value) {
    const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffffU;
    const uint32_t sign = std::bit_cast<uint32_t>(value) == magnitude ? 0 : kSign;
    if (magnitude > 0x7f800000U) return {static_cast<Bits>(sign | (kSign - 1))};
    uint32_t code = 0;
    if (magnitude < kRebias + (1U << 23)) {
      // In the sum with a float whose last bit is worth one subnormal step, the hardware does the rounding.
      constexpr float kCarrier = kSubnormalStep * 0x1p23F;
      code = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + kCarrier) - std::bit_cast<uint32_t>(kCarrier);
    } else {
      code = (magnitude - kRebias + (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1U)) >> kDropped;
    }
    return {static_cast<Bits>(sign | std::min(code, kSaturates ? kLargest : kLargest + 1))};
  }

  [[nodiscard]] constexpr float value() const {
    const uint32_t code = bits & (kSign - 1);
    float magnitude = std::bit_cast<float>((code << kDropped) + kRebias);
    if (code < 1U << kMantissa) magnitude = static_cast<float>(code) * kSubnormalStep;
    if (code > kLargest) {
      const bool is_infinite = code % (1U << kMantissa) == 0;
      magnitude = is_infinite ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::quiet_NaN();
    }
    return bits == code ? magnitude : -magnitude;
  }

  static constexpr float largest() { return SmallFloat{kLargest}.value(); }

  Bits bits;

 private:
  static constexpr uint32_t kSign = 1U << (8 * sizeof(Bits) - 1);
  static constexpr int kDropped = 23 - kMantissa;
  /// The difference from f32's exponent bias, in f32's exponent field.
  static constexpr uint32_t kRebias = (128 - (kSign >> (kMantissa + 1))) << 23;
  static constexpr float kSubnormalStep = std::bit_cast<float>(kRebias + (1U << 23)) / (1 << kMantissa);
};

using F16 = SmallFloat<uint16_t, 10, 0x7bff, false>;
using E4m3 = SmallFloat<uint8_t, 3, 0x7e, true>;
using E5m2 = SmallFloat<uint8_t, 2, 0x7b, true>;

}  // namespace whelp
