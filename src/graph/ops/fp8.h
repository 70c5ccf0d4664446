#pragma once

#include <array>
#include <cstdint>

#include "graph/ops/traits.h"

// Matmuls in fp8, with delayed scaling. Only quant/fp8_matmuls.cpp and quant/frozen_weights.cpp make these.

namespace whelp::op {

/// The f32 variable that goes with a tensor of codes.
struct Fp8Scaling {
  /// A code times this is a value. It is a power of two, so dividing by it loses nothing.
  float scale;
  /// The largest magnitude that was cast since the last AdvanceFp8Scalings.
  float amax;
  /// The amaxes of the steps before, newest first.
  std::array<float, 16> history;
};

/// Tensor cores take rows of codes in multiples of this.
constexpr int64_t kFp8Alignment = 16;

/// x [rows, columns], scaling → codes? [rows, columns], transposed? [columns, rows + zeros up to kFp8Alignment]
///
/// The codes are x / scale, saturated. It also raises the scaling's amax, which running twice does not harm.
struct ToFp8 {
  static constexpr Traits kTraits{.name = "to_fp8"};
  enum Input : uint8_t { kX, kScaling };
  enum Output : uint8_t { kCodes, kTransposed };
};

/// e4m3 codes, scale f32 [1] → scale · codes, in a float type
struct FromFp8 {
  static constexpr Traits kTraits{.name = "from_fp8"};
  enum Input : uint8_t { kCodes, kScale };
};

/// codes [rows, columns] → [columns, rows]. kFp8Alignment divides both.
struct TransposeFp8 {
  static constexpr Traits kTraits{.name = "transpose_fp8"};
};

/// codes a [m, k], codes b [n, k], bias? [n], a's scaling, b's scaling → both scales · a · bᵀ + bias
///
/// It reads only the scale of a scaling, so that alone will do.
struct Fp8Matmul {
  static constexpr Traits kTraits{.name = "fp8_matmul", .addable_outputs = 0b1};
  enum Input : uint8_t { kA, kB, kBias, kAScaling, kBScaling };
};

/// scalings… → nothing
///
/// Moves each amax into its history, unless it is 0 or not finite, and sets it to 0. The scale becomes the least power
/// of two, from kLeastScale up, with which all of the history is at most `largest_code`. With no history it stays.
struct AdvanceFp8Scalings {
  static constexpr Traits kTraits{.name = "advance_fp8_scalings", .mutates = true};
  /// The product of two scales is a normal f32.
  static constexpr float kLeastScale = 0x1p-60F;
  float largest_code = 0;
};

}  // namespace whelp::op
