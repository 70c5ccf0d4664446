// Reads the codes and the scales of every type of blocks into vectors.

#if defined(WHELP_CPU_SIMD_BLOCK_FIELDS_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_BLOCK_FIELDS_INL_H
#undef WHELP_CPU_SIMD_BLOCK_FIELDS_INL_H
#else
#define WHELP_CPU_SIMD_BLOCK_FIELDS_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "backends/cpu/simd/lanes-inl.h"
#include "core/blocks.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

/// The weights in a small block, which is one group, and in a large one.
constexpr int kSmallBlock = 32;
constexpr int kLargeBlock = 256;
constexpr int kLeastGroup = 16;

template <typename Block>
constexpr bool kIsSmall = kFormatOf<Block>.block == kSmallBlock;
/// A group that is larger counts as several with the same scale.
template <typename Block>
constexpr int kGroupOf = std::min(kFormatOf<Block>.group, kSmallBlock);
template <typename Block>
constexpr bool kHasLevels = Block::kType == DType::iq4_nl || Block::kType == DType::iq4_xs;
/// Codes are read without a sign, and this one stands for 0. It is 0 in the types with offsets.
template <typename Block>
constexpr int kZeroOf = Block::kType == DType::q8_0 ? 128 : -Block{}.code(0);
template <typename Block>
constexpr bool kHasCodesAbove127 = kHasLevels<Block> || Block::kType == DType::q8_0;

/// Fetches kBytes that come a while later: the rows of a matrix are mostly read in order. They need not exist.
template <int kBytes>
HWY_INLINE void fetch_ahead(const void* block) {
  constexpr int kBytesAhead = 2048;
  HWY_UNROLL(4)
  for (int byte = 0; byte < kBytes; byte += 64) hwy::Prefetch(static_cast<const char*>(block) + kBytesAhead + byte);
}

// In what follows, a vector that is wider than a block goes on into `next`.

/// For each lane, the byte that holds its field.
template <typename Tag, int kCount, int kBits, int kRun>
HWY_INLINE hn::Vec<Tag> load_runs(Tag tag, const BitFields<kCount, kBits, kRun>& fields, int first,
                                  const BitFields<kCount, kBits, kRun>& next) {
  constexpr int kWidth = hn::MaxLanes(Tag());
  if constexpr (kWidth <= kRun) {
    return hn::LoadU(tag, &fields.bytes[fields.byte_of(first)]);
  } else if constexpr (kRun == 16 && kWidth * kBits <= 128) {
    return hn::LoadDup128(tag, &fields.bytes[fields.byte_of(first)]);
  } else {
    const hn::Half<Tag> half;
    const auto upper =
        kWidth > kCount ? load_runs(half, next, 0, next) : load_runs(half, fields, first + kWidth / 2, next);
    return hn::Combine(tag, upper, load_runs(half, fields, first, next));
  }
}

/// A field in each lane, at bit kPlace.
template <int kPlace, typename Tag, int kCount, int kBits, int kRun>
HWY_INLINE hn::Vec<Tag> load_fields(Tag tag, const BitFields<kCount, kBits, kRun>& fields, int first,
                                    const BitFields<kCount, kBits, kRun>& next) {
  constexpr int kWidth = hn::MaxLanes(Tag());
  const auto mask = hn::Set(tag, ((1 << kBits) - 1) << kPlace);
  if constexpr (kRun == 1) {
    const uint64_t bits = std::bit_cast<uint32_t>(fields) >> first |
                          uint64_t{kWidth > kCount ? std::bit_cast<uint32_t>(next) : 0} << kCount;
    return hn::IfThenElseZero(hn::LoadMaskBits(tag, reinterpret_cast<const uint8_t*>(&bits)), mask);
  } else {
    // Whole words are shifted, and the mask drops what crosses into another byte.
    static constexpr auto kShifts = [] {
      std::array<uint32_t, kLargeBlock / 4> shifts{};
      for (int i = 0; i < kLargeBlock; i += 4) shifts[i / 4] = BitFields<kCount, kBits, kRun>::shift_of(i);
      return shifts;
    }();
    const hn::Repartition<uint32_t, Tag> in_words;
    const auto words = hn::BitCast(in_words, load_runs(tag, fields, first, next));
    const auto lowered = kWidth <= kRun ? hn::ShiftRightSame(words, fields.shift_of(first))
                                        : hn::Shr(words, hn::LoadU(in_words, &kShifts[first / 4]));
    return hn::And(hn::BitCast(tag, kPlace == 0 ? lowered : hn::ShiftLeft<kPlace>(lowered)), mask);
  }
}

template <typename Tag, typename Block>
HWY_INLINE hn::Vec<Tag> load_codes(Tag tag, const Block& block, int first, const Block& next) {
  if constexpr (Block::kType == DType::q8_0) {
    using Bytes = BitFields<kSmallBlock, 8, kSmallBlock>;
    const auto bytes =
        load_runs(tag, reinterpret_cast<const Bytes&>(block.codes), first, reinterpret_cast<const Bytes&>(next.codes));
    return hn::Xor(bytes, hn::Set(tag, 128));
  } else if constexpr (kHasLevels<Block>) {
    static constexpr auto kLevels = [] {
      std::array<uint8_t, 16> levels{};
      for (int i = 0; i < 16; ++i) levels[i] = static_cast<uint8_t>(iq4_level(i) + kZeroOf<Block>);
      return levels;
    }();
    return hn::TableLookupBytes(hn::LoadDup128(tag, kLevels.data()), load_fields<0>(tag, block.low, first, next.low));
  } else if constexpr (requires { block.high; }) {
    constexpr int kLowBits = 8 / decltype(block.low)::kPerByte;
    return hn::Or(load_fields<0>(tag, block.low, first, next.low),
                  load_fields<kLowBits>(tag, block.high, first, next.high));
  } else {
    return load_fields<0>(tag, block.low, first, next.low);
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

template <int kPlace, typename Fields>
HWY_INLINE auto sixteen_fields(const Fields& fields, int first) {
  return load_fields<kPlace>(kSixteen, fields, first, fields);
}

HWY_INLINE std::array<int8_t, 16> as_array(hn::Vec<decltype(kSixteen)> bytes) {
  std::array<int8_t, 16> array{};
  hn::StoreU(bytes, kSixteen, reinterpret_cast<uint8_t*>(array.data()));
  return array;
}

/// Of a large block.
template <typename Block>
HWY_INLINE void unpack_scales(const Block& block, float* scales, [[maybe_unused]] float* offsets) {
  if constexpr (Block::kType == DType::q4_k || Block::kType == DType::q5_k) {
    scale_up(block.d, six_bit_fields<false>(block.scales), scales);
    scale_up<true>(block.m, six_bit_fields<true>(block.scales), offsets);
  } else if constexpr (Block::kType == DType::q6_k) {
    scale_up(block.d, block.scales, scales);
  } else if constexpr (Block::kType == DType::q2_k) {
    scale_up(block.d, as_array(sixteen_fields<0>(block.scales, 0)), scales);
    scale_up<true>(block.m, as_array(sixteen_fields<0>(block.scales, 16)), offsets);
  } else if constexpr (Block::kType == DType::q3_k) {
    const auto fields = hn::Or(sixteen_fields<0>(block.low_scales, 0), sixteen_fields<4>(block.high_scales, 0));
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
    std::fill_n(scales, kLargeBlock / kGroupOf<Block>, block.scale(0));
  }
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
