#pragma once

#include <algorithm>
#include <cmath>

namespace whelp {

/// A sum with it has no fraction left, so adding and subtracting it rounds to nearest, with no call or branch.
constexpr float kRounder = 0x1.8p23F;
/// A smaller step is 0 in f16.
constexpr float kLeastStep = 0x1p-25F;

/// The values that the weights of one group can take.
struct Levels {
  /// Of the nearest.
  [[nodiscard]] int code(float weight) const {
    const float inverse = std::abs(step) > kLeastStep ? 1 / step : 0;
    return static_cast<int>(std::min(std::max((weight - offset) * inverse, lowest), highest) + kRounder - kRounder);
  }
  /// With the bits that dequantizing gives.
  [[nodiscard]] float value(int code) const { return step * static_cast<float>(code) + offset; }

  float step, offset;
  /// Of the codes.
  float lowest, highest;
};

}  // namespace whelp
