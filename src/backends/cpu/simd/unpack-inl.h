// Brings every type of blocks into one form, a stretch of a row at a time, so that what reads that is compiled once.

#if defined(WHELP_CPU_SIMD_UNPACK_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_UNPACK_INL_H
#undef WHELP_CPU_SIMD_UNPACK_INL_H
#else
#define WHELP_CPU_SIMD_UNPACK_INL_H
#endif

#include "backends/cpu/simd/block_fields-inl.h"
#include "backends/cpu/simd/blocks.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

/// The most weights that are unpacked at once. A few such stretches stay in the L1 cache.
constexpr int64_t kStretch = 1024;

/// Weight i is scales[g] · (codes[i] − zero) + offsets[g], for its group g.
struct alignas(64) Stretch {
  std::array<uint8_t, kStretch> codes;
  std::array<float, kStretch / kLeastGroup> scales, offsets;
};

/// What a type of blocks is like when it is unpacked.
struct Unpacking {
  void (*unpack)(const std::byte* blocks, int64_t weights, Stretch& stretch);
  int group;
  int zero;
  /// Without them the offsets are not written.
  bool has_offsets;
  bool has_codes_above_127;
};

template <typename Block>
HWY_FLATTEN void unpack(const std::byte* bytes, int64_t weights, Stretch& stretch) {
  constexpr int kWeights = kFormatOf<Block>.block;
  constexpr int kGroups = kWeights / kGroupOf<Block>;
  constexpr bool kHasOffsets = kFormatOf<Block>.has_offsets;
  const hn::CappedTag<uint8_t, kWeights> tag;
  const int64_t count = weights / kWeights;
  // Those of small blocks are collected, and widened a vector at a time.
  std::array<F16, kStretch / kSmallBlock> scales{};
  std::array<F16, kStretch / kSmallBlock> offsets{};
  for (int64_t b = 0; b < count; ++b) {
    const Block& block = reinterpret_cast<const Block*>(bytes)[b];
    fetch_ahead<sizeof(Block)>(&block);
    if constexpr (kIsSmall<Block>) {
      scales[b] = block.d;
      if constexpr (kHasOffsets) offsets[b] = block.m;
    } else {
      unpack_scales(block, &stretch.scales[b * kGroups], &stretch.offsets[b * kGroups]);
    }
    HWY_UNROLL(8)
    for (int first = 0; first < kWeights; first += static_cast<int>(hn::MaxLanes(tag))) {
      hn::Store(load_codes(tag, block, first, block), tag, &stretch.codes[b * kWeights + first]);
    }
  }
  for (Whole at{0}; kIsSmall<Block> && at.index < count; at.index += kLanes) {
    store(load<hwy::float16_t>(scales.data(), at), stretch.scales.data(), at);
    if constexpr (kHasOffsets) store(load<hwy::float16_t>(offsets.data(), at), stretch.offsets.data(), at);
  }
}

inline Unpacking unpacking_of(DType dtype) {
  return visit_blocks(dtype, []<typename Block>(const Block&) {
    return Unpacking{unpack<Block>, kGroupOf<Block>, kZeroOf<Block>, kFormatOf<Block>.has_offsets,
                     kHasCodesAbove127<Block>};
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
