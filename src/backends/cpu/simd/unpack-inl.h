// Brings every type of blocks into one form, a stretch of a row at a time, so that all else is written once.

#if defined(WHELP_CPU_SIMD_UNPACK_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_UNPACK_INL_H
#undef WHELP_CPU_SIMD_UNPACK_INL_H
#else
#define WHELP_CPU_SIMD_UNPACK_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "backends/cpu/simd/blocks.h"
#include "backends/cpu/simd/lanes-inl.h"
#include "core/blocks.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

/// The most weights that are unpacked at once. A few such stretches stay in the L1 cache.
constexpr int64_t kStretch = 1024;
constexpr int kLeastGroup = 16;
constexpr int kLargestGroup = 32;

/// Weight i is scales[g] · (codes[i] − zero) + offsets[g], for its group g. Zeros fill the last vector of groups.
struct alignas(64) Stretch {
  std::array<uint8_t, kStretch> codes;
  std::array<float, kStretch / kLeastGroup + kLanes> scales, offsets;
};

/// What a type of blocks is like when it is unpacked.
struct Unpacking {
  void (*unpack)(const std::byte* blocks, int64_t count, Stretch& stretch);
  int group;
  int zero;
  /// Without them the offsets are not written. With them, `zero` is 0.
  bool has_offsets;
  bool has_codes_above_127;
};

template <typename Block>
constexpr int kGroupOf = std::min(kFormatOf<Block>.group, kLargestGroup);
template <typename Block>
constexpr bool kHasLevels = Block::kType == DType::iq4_nl || Block::kType == DType::iq4_xs;
template <typename Block>
constexpr int kZeroOf = Block::kType == DType::q8_0 ? 128 : -Block{}.code(0);

/// For each lane, the byte that holds its field.
template <typename Tag, int kCount, int kBits, int kRun>
HWY_INLINE hn::Vec<Tag> load_runs(Tag tag, const BitFields<kCount, kBits, kRun>& fields, int first) {
  constexpr int kWidth = hn::MaxLanes(Tag());
  if constexpr (kWidth <= kRun) {
    return hn::LoadU(tag, &fields.bytes[fields.byte_of(first)]);
  } else if constexpr (kRun == 16 && kWidth * kBits <= 128) {
    return hn::LoadDup128(tag, &fields.bytes[fields.byte_of(first)]);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_runs(half, fields, first + kWidth / 2), load_runs(half, fields, first));
  }
}

/// A field in each lane, at bit kPlace.
template <int kPlace, typename Tag, int kCount, int kBits, int kRun>
HWY_INLINE hn::Vec<Tag> load_fields(Tag tag, const BitFields<kCount, kBits, kRun>& fields, int first) {
  constexpr int kWidth = hn::MaxLanes(Tag());
  const auto mask = hn::Set(tag, ((1 << kBits) - 1) << kPlace);
  if constexpr (kRun == 1) {
    std::array<uint8_t, 8> bits{};
    std::memcpy(bits.data(), &fields.bytes[first / 8], kWidth / 8);
    return hn::IfThenElseZero(hn::LoadMaskBits(tag, bits.data()), mask);
  } else {
    // Whole words are shifted, and the mask drops what crosses into another byte.
    static constexpr auto kShifts = [] {
      std::array<uint32_t, kCount / 4> shifts{};
      for (int word = 0; word < kCount / 4; ++word) shifts[word] = BitFields<kCount, kBits, kRun>::shift_of(4 * word);
      return shifts;
    }();
    const hn::Repartition<uint32_t, Tag> in_words;
    const auto words = hn::BitCast(in_words, load_runs(tag, fields, first));
    const auto lowered = kWidth <= kRun ? hn::ShiftRightSame(words, fields.shift_of(first))
                                        : hn::Shr(words, hn::LoadU(in_words, &kShifts[first / 4]));
    return hn::And(hn::BitCast(tag, kPlace == 0 ? lowered : hn::ShiftLeft<kPlace>(lowered)), mask);
  }
}

template <typename Tag, typename Block>
HWY_INLINE hn::Vec<Tag> load_codes(Tag tag, const Block& block, int first) {
  if constexpr (Block::kType == DType::q8_0) {
    return hn::Xor(hn::LoadU(tag, reinterpret_cast<const uint8_t*>(&block.codes[first])), hn::Set(tag, 128));
  } else if constexpr (kHasLevels<Block>) {
    static constexpr auto kLevels = [] {
      std::array<uint8_t, 16> levels{};
      for (int i = 0; i < 16; ++i) levels[i] = static_cast<uint8_t>(iq4_level(i) + kZeroOf<Block>);
      return levels;
    }();
    return hn::TableLookupBytes(hn::LoadDup128(tag, kLevels.data()), load_fields<0>(tag, block.low, first));
  } else if constexpr (requires { block.high; }) {
    constexpr int kLowBits = 8 / decltype(block.low)::kPerByte;
    return hn::Or(load_fields<0>(tag, block.low, first), load_fields<kLowBits>(tag, block.high, first));
  } else {
    return load_fields<0>(tag, block.low, first);
  }
}

/// products[i] = ±factor · multipliers[i]
template <bool kNegated = false, size_t kCount>
HWY_INLINE void scale_up(F16 factor, const std::array<int8_t, kCount>& multipliers, float* products) {
  const hn::CappedTag<float, kCount> tag;
  const hn::Rebind<int32_t, decltype(tag)> words;
  const hn::Rebind<uint16_t, decltype(tag)> halves;
  const auto bits = hn::Set(halves, std::bit_cast<uint16_t>(factor));
  const auto factors = hn::PromoteTo(tag, hn::BitCast(hn::Rebind<hwy::float16_t, decltype(tag)>(), bits));
  for (size_t i = 0; i < kCount; i += hn::MaxLanes(tag)) {
    const auto wide = hn::PromoteTo(words, hn::LoadU(hn::Rebind<int8_t, decltype(tag)>(), &multipliers[i]));
    hn::StoreU(hn::Mul(hn::ConvertTo(tag, wide), kNegated ? hn::Neg(factors) : factors), tag, products + i);
  }
}

/// All eight scales of a ScalesAndMinima at once, or all its minima.
template <bool kMinima>
HWY_INLINE std::array<int8_t, 8> six_bit_fields(const ScalesAndMinima& packed) {
  const auto words = std::bit_cast<std::array<uint32_t, 3>>(packed.bytes);
  const uint32_t own = words[kMinima ? 1 : 0];
  const uint64_t last_four = (words[2] >> (kMinima ? 4 : 0) & 0x0f0f0f0fU) | (own >> 2 & 0x30303030U);
  return std::bit_cast<std::array<int8_t, 8>>((own & 0x3f3f3f3fU) | last_four << 32);
}

constexpr hn::Full128<uint8_t> kSixteen;

HWY_INLINE std::array<int8_t, 16> as_array(hn::Vec<decltype(kSixteen)> bytes) {
  std::array<int8_t, 16> array{};
  hn::StoreU(bytes, kSixteen, reinterpret_cast<uint8_t*>(array.data()));
  return array;
}

/// Of a block of 256 weights.
template <typename Block>
HWY_INLINE void unpack_scales(const Block& block, float* scales, [[maybe_unused]] float* offsets) {
  if constexpr (Block::kType == DType::q4_k || Block::kType == DType::q5_k) {
    scale_up(block.d, six_bit_fields<false>(block.scales), scales);
    scale_up<true>(block.m, six_bit_fields<true>(block.scales), offsets);
  } else if constexpr (Block::kType == DType::q6_k) {
    scale_up(block.d, block.scales, scales);
  } else if constexpr (Block::kType == DType::q2_k) {
    scale_up(block.d, as_array(load_fields<0>(kSixteen, block.scales, 0)), scales);
    scale_up<true>(block.m, as_array(load_fields<0>(kSixteen, block.scales, 16)), offsets);
  } else if constexpr (Block::kType == DType::q3_k) {
    const auto fields =
        hn::Or(load_fields<0>(kSixteen, block.low_scales, 0), load_fields<4>(kSixteen, block.high_scales, 0));
    scale_up(block.d, as_array(hn::Sub(fields, hn::Set(kSixteen, 32))), scales);
  } else if constexpr (Block::kType == DType::iq4_xs) {
    uint64_t multipliers = 0;
    HWY_UNROLL(8)
    for (int g = 0; g < 8; ++g) {
      multipliers |= uint64_t{static_cast<uint8_t>((block.low_scales[g] | block.high_scales[g] << 4) - 32)} << 8 * g;
    }
    scale_up(block.d, std::bit_cast<std::array<int8_t, 8>>(multipliers), scales);
  } else {
    static_assert(kFormatOf<Block>.group == kFormatOf<Block>.block);
    std::fill_n(scales, kFormatOf<Block>.block / kLargestGroup, block.scale(0));
  }
}

/// Calls visit(b) for each block, and fetches those that follow: the rows of a matrix are mostly read in order.
template <typename Block, typename Visitor>
HWY_INLINE void for_each_block(const Block* blocks, int64_t count, Visitor visit) {
  constexpr int kBytesAhead = 1536;
  constexpr int kAtOnce = std::max<int>(1, 128 / sizeof(Block));
  int64_t b = 0;
  for (; b + kAtOnce <= count; b += kAtOnce) {
    HWY_UNROLL(4)
    for (size_t byte = 0; byte < kAtOnce * sizeof(Block); byte += 64) {
      hwy::Prefetch(reinterpret_cast<const char*>(blocks + b) + kBytesAhead + byte);
    }
    HWY_UNROLL(8)
    for (int i = 0; i < kAtOnce; ++i) visit(b + i);
  }
  for (; b < count; ++b) visit(b);
}

template <typename Block>
HWY_INLINE void unpack_codes(const Block& block, uint8_t* codes) {
  constexpr int kWeights = kFormatOf<Block>.block;
  const hn::CappedTag<uint8_t, kWeights> tag;
  HWY_UNROLL(8)
  for (int first = 0; first < kWeights; first += static_cast<int>(hn::MaxLanes(tag))) {
    hn::Store(load_codes(tag, block, first), tag, codes + first);
  }
}

/// For blocks of one group. Their f16 are collected first, so that those stores have ended when vectors load them.
template <typename Block>
HWY_FLATTEN void unpack_small_blocks(const std::byte* bytes, int64_t weights, Stretch& stretch) {
  constexpr bool kHasOffsets = kFormatOf<Block>.has_offsets;
  const auto* blocks = reinterpret_cast<const Block*>(bytes);
  const int64_t count = weights / kLargestGroup;
  std::array<F16, kStretch / kLargestGroup> scales{};
  std::array<F16, kStretch / kLargestGroup> offsets{};
  HWY_UNROLL(8)
  for (int64_t b = 0; b < count; ++b) {
    scales[b] = blocks[b].d;
    if constexpr (kHasOffsets) offsets[b] = blocks[b].m;
  }
  for_each_block(blocks, count,
                 [&](int64_t b) HWY_ATTR { unpack_codes(blocks[b], &stretch.codes[b * kLargestGroup]); });
  for (Whole at{0}; at.index < count; at.index += kLanes) {
    store(load<hwy::float16_t>(scales.data(), at), stretch.scales.data(), at);
    if constexpr (kHasOffsets) store(load<hwy::float16_t>(offsets.data(), at), stretch.offsets.data(), at);
  }
}

template <typename Block>
HWY_FLATTEN void unpack_large_blocks(const std::byte* bytes, int64_t weights, Stretch& stretch) {
  constexpr int kWeights = kFormatOf<Block>.block;
  constexpr int kGroups = kWeights / kGroupOf<Block>;
  const auto* blocks = reinterpret_cast<const Block*>(bytes);
  const int64_t count = weights / kWeights;
  for_each_block(blocks, count, [&](int64_t b) HWY_ATTR {
    unpack_scales(blocks[b], &stretch.scales[b * kGroups], &stretch.offsets[b * kGroups]);
    unpack_codes(blocks[b], &stretch.codes[b * kWeights]);
  });
  store(splat(0), stretch.scales.data(), Whole{count * kGroups});
  if constexpr (kFormatOf<Block>.has_offsets) store(splat(0), stretch.offsets.data(), Whole{count * kGroups});
}

inline Unpacking unpacking_of(DType dtype) {
  return visit_blocks(dtype, []<typename Block>(const Block&) {
    Unpacking type{.group = kGroupOf<Block>,
                   .zero = kZeroOf<Block>,
                   .has_offsets = kFormatOf<Block>.has_offsets,
                   .has_codes_above_127 = kHasLevels<Block> || Block::kType == DType::q8_0};
    if constexpr (kFormatOf<Block>.block == kLargestGroup) {
      type.unpack = unpack_small_blocks<Block>;
    } else {
      type.unpack = unpack_large_blocks<Block>;
    }
    return type;
  });
}

template <typename T>
HWY_FLATTEN void dequantize(BlockView blocks, void* weights, int64_t count) {
  const Unpacking type = unpacking_of(blocks.dtype);
  const auto zero = hn::Set(kI32, type.zero);
  Stretch stretch;
  for (int64_t first = 0; first < count; first += kStretch) {
    const int64_t length = std::min(kStretch, count - first);
    type.unpack(blocks.from(0, first).data, length, stretch);
    for (Whole at{0}; at.index < length; at.index += kLanes) {
      const int64_t g = at.index >> std::countr_zero<unsigned>(type.group);
      const auto codes = hn::Sub(hn::PromoteTo(kI32, load_stored<uint8_t>(stretch.codes.data(), at)), zero);
      const Vector scaled = hn::Mul(hn::ConvertTo(kF32, codes), splat(stretch.scales[g]));
      store<T>(type.has_offsets ? hn::Add(scaled, splat(stretch.offsets[g])) : scaled, weights,
               Whole{first + at.index});
    }
  }
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
