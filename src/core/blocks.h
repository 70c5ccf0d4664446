#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/small_floats.h"

// GGUF's blocks as they lie in its files, and the definition of their weights. Weight i of a block is
// scale(g) · code(i) + offset(g), where g is i / LowBitLayout::group. Every product is exact in f32, so a weight has
// the same bits whether or not the sum is fused. All of it is constexpr, which lets CUDA's kernels call it.

namespace whelp {

/// `kCount` numbers of `kBits` each. The first `kRun` are the lowest bits of as many bytes, the next `kRun` the bits
/// above those, and so on; when those bytes are full, the next `kRun` bytes follow. So a shift and a mask of a vector
/// give neighbours.
template <int kCount, int kBits, int kRun>
struct BitFields {
  static constexpr int kPerByte = 8 / kBits;

  static constexpr int byte_of(int i) { return i / (kRun * kPerByte) * kRun + i % kRun; }
  static constexpr int shift_of(int i) { return i / kRun % kPerByte * kBits; }

  constexpr int operator[](int i) const { return bytes[byte_of(i)] >> shift_of(i) & ((1 << kBits) - 1); }
  /// Takes the lowest bits of `value`. The field must be 0.
  constexpr void put(int i, int value) {
    bytes[byte_of(i)] |= static_cast<uint8_t>((value & ((1 << kBits) - 1)) << shift_of(i));
  }

  std::array<uint8_t, kCount / kPerByte> bytes;
};

/// Eight scales and eight minima of 6 bits. The first four of each are the low bits of a byte, whose other two bits are
/// the top of one of the last four.
struct ScalesAndMinima {
  [[nodiscard]] constexpr int scale(int g) const { return field(g, 0); }
  [[nodiscard]] constexpr int minimum(int g) const { return field(g, 4); }
  /// Both must be 0.
  constexpr void put(int g, int scale, int minimum) {
    if (g < 4) {
      bytes[g] |= static_cast<uint8_t>(scale);
      bytes[g + 4] |= static_cast<uint8_t>(minimum);
    } else {
      bytes[g - 4] |= static_cast<uint8_t>(scale >> 4 << 6);
      bytes[g] |= static_cast<uint8_t>(minimum >> 4 << 6);
      bytes[g + 4] = static_cast<uint8_t>((scale & 15) | (minimum & 15) << 4);
    }
  }

  std::array<uint8_t, 12> bytes;

 private:
  [[nodiscard]] constexpr int field(int g, int skip) const {
    return g < 4 ? bytes[g + skip] & 63 : (bytes[g + 4] >> skip & 15) | bytes[g + skip - 4] >> 6 << 4;
  }
};

/// The 16 codes of the IQ4 types, which lie closer together near 0.
constexpr int iq4_level(int index) {
  // −127, −104, −83, −65, −49, −35, −22, −10, then 1, 13, 25, 38, 53, 69, 89, 113. A GPU keeps these in registers.
  const uint64_t levels = index < 8 ? 0xf6eaddcfbfad9881U : 0x7159453526190d01U;
  return static_cast<int8_t>(levels >> (index % 8 * 8));
}

struct BlockQ40 {
  static constexpr DType kType = DType::q4_0;
  [[nodiscard]] constexpr int code(int i) const { return low[i] - 8; }
  [[nodiscard]] constexpr float scale(int) const { return d.value(); }

  F16 d;
  BitFields<32, 4, 16> low;
};

struct BlockQ41 {
  static constexpr DType kType = DType::q4_1;
  [[nodiscard]] constexpr int code(int i) const { return low[i]; }
  [[nodiscard]] constexpr float scale(int) const { return d.value(); }
  [[nodiscard]] constexpr float offset(int) const { return m.value(); }

  F16 d, m;
  BitFields<32, 4, 16> low;
};

struct BlockQ50 {
  static constexpr DType kType = DType::q5_0;
  [[nodiscard]] constexpr int code(int i) const { return (low[i] | high[i] << 4) - 16; }
  [[nodiscard]] constexpr float scale(int) const { return d.value(); }

  F16 d;
  BitFields<32, 1, 1> high;
  BitFields<32, 4, 16> low;
};

struct BlockQ51 {
  static constexpr DType kType = DType::q5_1;
  [[nodiscard]] constexpr int code(int i) const { return low[i] | high[i] << 4; }
  [[nodiscard]] constexpr float scale(int) const { return d.value(); }
  [[nodiscard]] constexpr float offset(int) const { return m.value(); }

  F16 d, m;
  BitFields<32, 1, 1> high;
  BitFields<32, 4, 16> low;
};

struct BlockQ80 {
  static constexpr DType kType = DType::q8_0;
  [[nodiscard]] constexpr int code(int i) const { return codes[i]; }
  [[nodiscard]] constexpr float scale(int) const { return d.value(); }

  F16 d;
  std::array<int8_t, 32> codes;
};

struct BlockQ2K {
  static constexpr DType kType = DType::q2_k;
  [[nodiscard]] constexpr int code(int i) const { return low[i]; }
  [[nodiscard]] constexpr float scale(int g) const { return d.value() * static_cast<float>(scales[g]); }
  [[nodiscard]] constexpr float offset(int g) const { return -(m.value() * static_cast<float>(scales[g + 16])); }

  /// The groups' scales, then their minima.
  BitFields<32, 4, 16> scales;
  BitFields<256, 2, 32> low;
  F16 d, m;
};

struct BlockQ3K {
  static constexpr DType kType = DType::q3_k;
  [[nodiscard]] constexpr int code(int i) const { return (low[i] | high[i] << 2) - 4; }
  [[nodiscard]] constexpr float scale(int g) const {
    return d.value() * static_cast<float>((low_scales[g] | high_scales[g] << 4) - 32);
  }

  BitFields<256, 1, 32> high;
  BitFields<256, 2, 32> low;
  BitFields<16, 4, 8> low_scales;
  BitFields<16, 2, 4> high_scales;
  F16 d;
};

struct BlockQ4K {
  static constexpr DType kType = DType::q4_k;
  [[nodiscard]] constexpr int code(int i) const { return low[i]; }
  [[nodiscard]] constexpr float scale(int g) const { return d.value() * static_cast<float>(scales.scale(g)); }
  [[nodiscard]] constexpr float offset(int g) const { return -(m.value() * static_cast<float>(scales.minimum(g))); }

  F16 d, m;
  ScalesAndMinima scales;
  BitFields<256, 4, 32> low;
};

struct BlockQ5K {
  static constexpr DType kType = DType::q5_k;
  [[nodiscard]] constexpr int code(int i) const { return low[i] | high[i] << 4; }
  [[nodiscard]] constexpr float scale(int g) const { return d.value() * static_cast<float>(scales.scale(g)); }
  [[nodiscard]] constexpr float offset(int g) const { return -(m.value() * static_cast<float>(scales.minimum(g))); }

  F16 d, m;
  ScalesAndMinima scales;
  BitFields<256, 1, 32> high;
  BitFields<256, 4, 32> low;
};

struct BlockQ6K {
  static constexpr DType kType = DType::q6_k;
  [[nodiscard]] constexpr int code(int i) const { return (low[i] | high[i] << 4) - 32; }
  [[nodiscard]] constexpr float scale(int g) const { return d.value() * static_cast<float>(scales[g]); }

  BitFields<256, 4, 64> low;
  BitFields<256, 2, 32> high;
  std::array<int8_t, 16> scales;
  F16 d;
};

struct BlockIq4Nl {
  static constexpr DType kType = DType::iq4_nl;
  [[nodiscard]] constexpr int code(int i) const { return iq4_level(low[i]); }
  [[nodiscard]] constexpr float scale(int) const { return d.value(); }

  F16 d;
  BitFields<32, 4, 16> low;
};

struct BlockIq4Xs {
  static constexpr DType kType = DType::iq4_xs;
  [[nodiscard]] constexpr int code(int i) const { return iq4_level(low[i]); }
  [[nodiscard]] constexpr float scale(int g) const {
    return d.value() * static_cast<float>((low_scales[g] | high_scales[g] << 4) - 32);
  }

  F16 d;
  BitFields<8, 2, 1> high_scales;
  BitFields<8, 4, 1> low_scales;
  BitFields<256, 4, 16> low;
};

struct BlockTq20 {
  static constexpr DType kType = DType::tq2_0;
  [[nodiscard]] constexpr int code(int i) const { return low[i] - 1; }
  [[nodiscard]] constexpr float scale(int) const { return d.value(); }

  BitFields<256, 2, 32> low;
  F16 d;
};

template <typename Block>
constexpr LowBitLayout kFormatOf = format_of(Block::kType);

/// Calls visit(a block of zeros) for a type that is_blocks.
template <typename Visit>
constexpr decltype(auto) visit_blocks(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::q4_0: return visit(BlockQ40{});
    case DType::q4_1: return visit(BlockQ41{});
    case DType::q5_0: return visit(BlockQ50{});
    case DType::q5_1: return visit(BlockQ51{});
    case DType::q2_k: return visit(BlockQ2K{});
    case DType::q3_k: return visit(BlockQ3K{});
    case DType::q4_k: return visit(BlockQ4K{});
    case DType::q5_k: return visit(BlockQ5K{});
    case DType::q6_k: return visit(BlockQ6K{});
    case DType::iq4_nl: return visit(BlockIq4Nl{});
    case DType::iq4_xs: return visit(BlockIq4Xs{});
    case DType::tq2_0: return visit(BlockTq20{});
    default: return visit(BlockQ80{});
  }
}

/// Weights `first` to `first` + `kCount` of a block, which lie in one group.
template <int kCount, typename Block>
constexpr void dequantize_run(const Block& block, int first, float* weights) {
  constexpr int kGroup = kFormatOf<Block>.group;
  const float scale = block.scale(first / kGroup);
  for (int i = 0; i < kCount; ++i) weights[i] = scale * static_cast<float>(block.code(first + i));
  if constexpr (kFormatOf<Block>.has_offsets) {
    const float offset = block.offset(first / kGroup);
    for (int i = 0; i < kCount; ++i) weights[i] += offset;
  }
}

template <typename Block>
constexpr void dequantize_block(const Block& block, float* weights) {
  static_assert(sizeof(Block) == kFormatOf<Block>.block_bytes);
  constexpr int kRun = 16;
  constexpr int kWeights = kFormatOf<Block>.block;
  for (int first = 0; first < kWeights; first += kRun) dequantize_run<kRun>(block, first, weights + first);
}

}  // namespace whelp
