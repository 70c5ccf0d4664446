// Rounds rows to 8 bits, so that their products with each group of a matrix of blocks can be summed in integers.

#if defined(WHELP_CPU_SIMD_ROUNDED_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_ROUNDED_INL_H
#undef WHELP_CPU_SIMD_ROUNDED_INL_H
#else
#define WHELP_CPU_SIMD_ROUNDED_INL_H
#endif

#include "backends/cpu/simd/integers-inl.h"
#include "backends/cpu/simd/unpack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

template <int kGroup>
HWY_INLINE void round_groups(const float* x, int64_t k, int zero, RoundedRows rounded) {
  for (int64_t g = 0; g < k / kGroup; ++g) {
    // Magnitudes are compared as integers, among which a NaN is the largest. The least one has a finite inverse.
    Words top = hn::BitCast(kI32, splat(1e-30F));
    for (int i = 0; i < kGroup; i += kLanes) {
      top = hn::Max(top, hn::BitCast(kI32, hn::Abs(load(x, Whole{g * kGroup + i}))));
    }
    const Vector scale = hn::Mul(hn::BitCast(kF32, hn::MaxOfLanes(kI32, top)), splat(1.F / 127));
    const Vector inverse = hn::Div(splat(1), scale);
    Words sums = hn::Zero(kI32);
    for (int i = 0; i < kGroup; i += kLanes) {
      const hn::Rebind<int8_t, decltype(kI32)> bytes;
      const Words codes = hn::NearestInt(hn::Mul(load(x, Whole{g * kGroup + i}), inverse));
      hn::StoreU(hn::DemoteTo(bytes, codes), bytes, rounded.codes() + g * kGroup + i);
      sums = hn::Add(sums, codes);
    }
    const int64_t sum = hn::ReduceSum(kI32, sums);
    rounded.scales()[g] = hn::GetLane(scale);
    rounded.sums()[g] = hn::GetLane(scale) * static_cast<float>(sum);
    rounded.corrections()[g] = static_cast<int32_t>(-zero * sum);
  }
  std::fill(rounded.codes() + k, rounded.codes() + round_up(k, 4 * kLanes), 0);
}

HWY_FLATTEN inline void round_row(const float* x, int64_t k, DType blocks, RoundedRows rounded) {
  const Unpacking type = unpacking_of(blocks);
  type.group == kLeastGroup ? round_groups<kLeastGroup>(x, k, type.zero, rounded)
                            : round_groups<kSmallBlock>(x, k, type.zero, rounded);
}

constexpr bool kHasVnni = HWY_TARGET == HWY_AVX3_DL;

/// Adds to each word the products of its four weights' codes with four of a row's. Chips without VNNI have a faster way
/// for weights' codes of at most 7 bits.
template <bool kSevenBits>
HWY_INLINE Words add_dots(Words weights, Words row, Words sums) {
  const auto signed_row = hn::BitCast(kI8, row);
  if constexpr (!kSevenBits) {
    return hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kU8, weights), signed_row, sums);
  } else if constexpr (HWY_ARCH_X86) {
    const auto pairs = hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, weights), signed_row);
    return hn::Add(sums, hn::WidenMulPairwiseAdd(kI32, pairs, hn::Set(kI16, 1)));
  } else {
    return hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kI8, weights), signed_row, sums);
  }
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
