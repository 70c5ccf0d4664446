// Pairs of bf16: making them, and summing their products.

#if defined(WHELP_CPU_SIMD_PAIRS_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_PAIRS_INL_H
#undef WHELP_CPU_SIMD_PAIRS_INL_H
#else
#define WHELP_CPU_SIMD_PAIRS_INL_H
#endif

#include "backends/cpu/simd/gemm-inl.h"

#if HWY_NATIVE_DOT_BF16
HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

/// A row's elements as bf16, each in the lower half of a lane.
template <typename T, typename Place>
HWY_INLINE Bits load_halves(const T* row, Place at) {
  const hn::Rebind<uint16_t, decltype(kF32)> halves;
  if constexpr (hwy::IsSame<T, float>()) {
    return hn::PromoteTo(kU32, hn::BitCast(halves, narrowed<hwy::bfloat16_t>(load(row, at))));
  } else {
    return hn::PromoteTo(kU32, hn::BitCast(halves, load_stored<T>(row, at)));
  }
}

template <typename T>
HWY_FLATTEN void pair_rows(const void* x, int64_t stride, int64_t rows, int64_t columns, Floats pairs) {
  for (int64_t r = 0; r < rows; r += 2) {
    const T* first = static_cast<const T*>(x) + r * stride;
    for_each_vector(columns, [&](auto at) HWY_ATTR {
      const Bits second = r + 1 < rows ? load_halves(first + stride, at) : hn::Zero(kU32);
      store(hn::BitCast(kF32, hn::Or(load_halves(first, at), hn::ShiftLeft<16>(second))), pairs[r / 2], at);
    });
  }
}

HWY_FLATTEN inline void pair_columns(const float* x, float* pairs, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR { store<hwy::bfloat16_t>(load(x, at), pairs, at); });
}

struct PairTerms {
  /// The instruction takes six cycles, and two start in each.
  static constexpr int kRows = 8;

  static HWY_INLINE Vector add_product(Vector a, Vector b, Vector sum) {
    const hn::Repartition<hwy::bfloat16_t, decltype(kF32)> pairs;
    Vector odd_sum = splat(0);
    sum = hn::ReorderWidenMulAccumulate(kF32, hn::BitCast(pairs, a), hn::BitCast(pairs, b), sum, odd_sum);
    return hn::RearrangeToOddPlusEven(sum, odd_sum);
  }
};

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
