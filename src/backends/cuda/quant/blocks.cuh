#pragma once

#include <numeric>

#include "backends/cuda/quant/blocks.h"
#include "backends/cuda/runtime/vectors.cuh"
#include "core/blocks.h"

// Decodes the blocks of core/blocks.h, four codes to an instruction. A kernel takes their type at run time and calls
// visit_blocks around its decoding alone, so that the rest of it is compiled once.

namespace whelp::cuda {
namespace blocks {

constexpr uint32_t kEachByte = 0x01010101;

/// N bytes.
template <int N>
using Words = Vector<uint32_t, N / 4>;

/// From an address that is a multiple of kAlignment, which may be as little as 2.
template <int N, size_t kAlignment>
__device__ Words<N> fetch_words(const uint8_t* source) {
  Words<N> words;
  if constexpr (kAlignment % 4 == 0) {
    constexpr int kAtOnce = std::gcd(kAlignment, N);
#pragma unroll
    for (int i = 0; i < N; i += kAtOnce) copy_words<uint8_t, kAtOnce>(&words[i / 4], source + i);
  } else {
    const uint32_t skew = reinterpret_cast<uintptr_t>(source) & 2;
    const auto* aligned = reinterpret_cast<const uint32_t*>(source - skew);
    const uint32_t last = *reinterpret_cast<const uint32_t*>(source + skew + N - 4);
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      words[i] = __funnelshift_r(aligned[i], i + 1 < N / 4 ? aligned[i + 1] : last, 8 * skew);
    }
  }
  return words;
}

/// N neighbouring fields, each in a byte, from bit kPlace up.
template <int N, size_t kAlignment, int kPlace, int kCount, int kBits, int kRun>
__device__ Words<N> spread(const BitFields<kCount, kBits, kRun>& fields, int first) {
  const uint8_t* source = fields.bytes.data() + fields.byte_of(first);
  Words<N> words;
  if constexpr (kRun == 1) {
    static_assert(kBits == 1);
    const uint32_t bits = *reinterpret_cast<const Word<N / 8>*>(source);
    // The product has four copies of a nibble, each 7 bits further up.
#pragma unroll
    for (int i = 0; i < N / 4; ++i) words[i] = (bits >> 4 * i & 15) * (0x00204081U << kPlace);
  } else {
    words = fetch_words<N, kAlignment>(source);
#pragma unroll
    for (int i = 0; i < N / 4; ++i) words[i] = __funnelshift_r(words[i], words[i], fields.shift_of(first) - kPlace);
  }
#pragma unroll
  for (int i = 0; i < N / 4; ++i) words[i] &= ((1U << kBits) - 1) * kEachByte << kPlace;
  return words;
}

/// iq4_level of each byte.
__device__ inline uint32_t iq4_levels(uint32_t indices) {
  const auto four_from = [](int first) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word |= static_cast<uint32_t>(iq4_level(first + i) & 255) << 8 * i;
    return word;
  };
  const uint32_t nibbles = __byte_perm(indices | indices >> 4, 0, 0x20);
  const uint32_t low = __byte_perm(four_from(0), four_from(4), nibbles & 0x7777);
  const uint32_t high = __byte_perm(four_from(8), four_from(12), nibbles & 0x7777);
  return __byte_perm(low, high, 0x3210 | (nibbles >> 1 & 0x4444));
}

template <typename Block>
constexpr bool kHasLevels = Block::kType == DType::iq4_nl || Block::kType == DType::iq4_xs;

/// What codes_of leaves to be added to each byte.
template <typename Block>
constexpr int kLowestCode = kHasLevels<Block> ? 0 : Block{}.code(0);

/// As signed bytes.
template <int N, typename Block>
__device__ Words<N> codes_of(const Block& block, int first) {
  if constexpr (Block::kType == DType::q8_0) {
    return fetch_words<N, 2>(reinterpret_cast<const uint8_t*>(block.codes.data()) + first);
  } else {
    Words<N> codes = spread<N, std::gcd(sizeof(Block), offsetof(Block, low)), 0>(block.low, first);
    if constexpr (requires { block.high; }) {
      constexpr int kLowBits = 8 / decltype(block.low)::kPerByte;
      const Words<N> high = spread<N, std::gcd(sizeof(Block), offsetof(Block, high)), kLowBits>(block.high, first);
#pragma unroll
      for (int i = 0; i < N / 4; ++i) codes[i] |= high[i];
    }
    if constexpr (kHasLevels<Block>) {
#pragma unroll
      for (int i = 0; i < N / 4; ++i) codes[i] = iq4_levels(codes[i]);
    }
    return codes;
  }
}

/// One instruction, where F16::value takes a dozen.
__device__ inline float widened(F16 half) { return __half2float(__ushort_as_half(half.bits)); }

template <typename Block>
__device__ float scale_of(const Block& block, int group) {
  const float d = widened(block.d);
  if constexpr (requires { block.high_scales; }) {
    return d * static_cast<float>((block.low_scales[group] | block.high_scales[group] << 4) - 32);
  } else if constexpr (requires { block.scales.scale(group); }) {
    return d * static_cast<float>(block.scales.scale(group));
  } else if constexpr (requires { block.scales; }) {
    return d * static_cast<float>(block.scales[group]);
  } else {
    return d;
  }
}

template <typename Block>
__device__ float offset_of(const Block& block, int group) {
  if constexpr (!kFormatOf<Block>.has_offsets) {
    return -0.0F;  // adding it leaves the sign of a zero
  } else if constexpr (requires { block.scales.minimum(group); }) {
    return -(widened(block.m) * static_cast<float>(block.scales.minimum(group)));
  } else if constexpr (requires { block.scales; }) {
    return -(widened(block.m) * static_cast<float>(block.scales[group + 16]));
  } else {
    return widened(block.m);
  }
}

}  // namespace blocks

/// 8 or 16 neighbouring weights of a row of blocks, from a column that is a multiple of that.
template <int N, typename Block>
class BlockRun {
 public:
  __device__ BlockRun(const std::byte* row, uint32_t column) {
    constexpr uint32_t kWeights = kFormatOf<Block>.block;
    constexpr int kGroup = kFormatOf<Block>.group;
    const Block& block = reinterpret_cast<const Block*>(row)[column / kWeights];
    const int first = static_cast<int>(column % kWeights);
    codes_ = blocks::codes_of<N>(block, first);
    scale_ = blocks::scale_of(block, first / kGroup);
    offset_ = blocks::offset_of(block, first / kGroup);
  }

  __device__ void make_zeros() { scale_ = offset_ = 0; }

  /// With the bits of dequantize_run.
  [[nodiscard]] __device__ Floats<N> weights() const {
    Floats<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = fmaf(scale_, kCarrier - carried(i), offset_);
    return result;
  }

  /// For sums in 16 bits. It saves an instruction in three, and may be off by 2^-16 of the scale.
  [[nodiscard]] __device__ Floats<N> quick_weights() const {
    const float offset = fmaf(scale_, kCarrier, offset_);
    Floats<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = fmaf(-scale_, carried(i), offset);
    return result;
  }

 private:
  /// Within 128 of this float, adding 2^15 to its bits adds 1 to it.
  static constexpr float kCarrier = 384;
  static constexpr int kOne = 1 << 15;

  /// kCarrier − code i. A dot product picks the byte and moves it there at once; converting would be 4 times slower.
  [[nodiscard]] __device__ float carried(int i) const {
    constexpr int kLowest = blocks::kLowestCode<Block>;
    const int start = __float_as_int(kCarrier) - kLowest * kOne;
    const auto minus_one = static_cast<int>(uint32_t{kOne} << i % 2 * 16);
    const auto word = static_cast<int>(codes_[i / 4]);
    return __int_as_float(i % 4 < 2 ? __dp2a_lo(minus_one, word, start) : __dp2a_hi(minus_one, word, start));
  }

  blocks::Words<N> codes_;
  float scale_, offset_;
};

/// Eight of them, from a column that is a multiple of 8.
__device__ inline Floats<8> weights_at(DType type, const std::byte* row, int column) {
  return visit_blocks(type, [&]<typename Block>(Block) { return BlockRun<8, Block>(row, column).weights(); });
}

/// Each lane's part of the dot products of some rows with k elements of type T. x(column) gives 16 of those.
template <typename T, int kRows, typename X>
__device__ Floats<kRows> dots_with_blocks(DType type, const std::byte* const (&rows)[kRows], int k, X x) {
  constexpr int kRun = 16;
  Floats<kRows> sums = filled<kRows>(0);
  visit_blocks(type, [&]<typename Block>(Block) {
#pragma unroll 1
    for (int column = threadIdx.x % kWarp * kRun; column < k; column += kWarp * kRun) {
      const Floats<kRun> values = x(column);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const BlockRun<kRun, Block> run(rows[row], column);
        const Floats<kRun> weights = sizeof(T) == 2 ? run.quick_weights() : run.weights();
#pragma unroll
        for (int i = 0; i < kRun; ++i) sums[row] += values[i] * weights[i];
      }
    }
  });
  return sums;
}

}  // namespace whelp::cuda
