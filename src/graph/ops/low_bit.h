#pragma once

#include <cstdint>

#include "core/low_bit.h"
#include "graph/ops/traits.h"

// Integer matmuls. Codes are i8 [rows, columns + zeros up to a multiple of 4], so that a row is whole 32-bit words.
// Scales are f32, and a vector of them is shared out evenly among the rows: one for all, one for each head, or one
// each. The last two operations take blocks instead (core/blocks.h), which hold their own scales. A tensor of blocks is
// always a variable, with a row for each output.

namespace whelp::op {

/// x [rows, columns], scales? → codes, and unless scales were given, scales [rows] = range.scale_for(max|x|)
///
/// The arithmetic is that of code_of() in core/low_bit.h.
struct Quantize {
  static constexpr Traits kTraits{.name = "quantize"};
  enum Input : uint8_t { kX, kGivenScales };
  enum Output : uint8_t { kCodes, kScales };
  CodeRange range;
};

/// f32 weights [rows, columns] → codes, scales [matrices], for as many matrices one below the other
///
/// The arithmetic is that of weight_scale() and weight_code() in core/low_bit.h.
struct QuantizeWeights {
  static constexpr Traits kTraits{.name = "quantize_weights"};
  enum Output : uint8_t { kCodes, kScales };
  WeightFormat format = WeightFormat::int8;
};

/// codes, scales → (code + offset) · scale [rows, columns], in any float type
struct Dequantize {
  static constexpr Traits kTraits{.name = "dequantize"};
  int offset = 0;
};

/// i8 [rows, packed_row_bytes(columns, bits)] → codes. See packed_code() in core/low_bit.h.
struct UnpackCodes {
  static constexpr Traits kTraits{.name = "unpack_codes"};
  int bits = 2;
  int64_t columns = 0;
};

/// codes a [tokens or tokens · heads, k], codes b [heads · n, k], a_scales?, b_scales? → [tokens, heads · n]
///
/// For each head, (a + a_offset) · bᵀ, summed exactly, times both scales, in any float type. Without scales the result
/// is the sum itself in i32, and k is at most kExactTerms. No code of b is −128.
struct IntegerMatmul {
  static constexpr Traits kTraits{.name = "integer_matmul"};
  enum Input : uint8_t { kA, kB, kAScales, kBScales };
  /// So many terms cannot overflow i32. A longer sum is split, and its parts are added as floats.
  static constexpr int64_t kExactTerms = 65536;
  int heads = 1;
  int a_offset = 0;
};

/// matrices [their rows, k] → their weights, one matrix below the other, in any float type
///
/// Each has its own type of blocks. There are several only for a stack, whose parts may also be floats.
struct DequantizeBlocks {
  static constexpr Traits kTraits{.name = "dequantize_blocks"};
};

/// x [m, k], a matrix of blocks [n, k], bias? [n] → x · matrixᵀ + bias, in x's type or f32
///
/// The weights may be rounded to x's type, and the bias has the result's. The matrix may be an output head, so no more
/// than kMostScratchBytes of it are dequantized at once.
struct QuantizedMatmul {
  static constexpr Traits kTraits{.name = "quantized_matmul"};
  enum Input : uint8_t { kX, kMatrix, kBias };
  static constexpr int64_t kMostScratchBytes = int64_t{128} << 20;
  /// x is [m, n], and the result is x · matrix, with no bias. That gives x's gradient.
  bool transposed = false;
  /// x may be rounded to 8 bits, with a scale for every 32 to 256 columns of a row, as in a Gemv with blocks.
  bool may_round = false;
};

}  // namespace whelp::op
