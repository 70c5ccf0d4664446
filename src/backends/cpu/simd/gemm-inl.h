// The GEMMs that are too skinny or too small to repay a library's packing of their operands.

#if defined(WHELP_CPU_SIMD_GEMM_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_GEMM_INL_H
#undef WHELP_CPU_SIMD_GEMM_INL_H
#else
#define WHELP_CPU_SIMD_GEMM_INL_H
#endif

#include "backends/cpu/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

/// Adds what kRows rows of b, from `first` on, give to every row of the sums.
template <typename T, int kRows>
HWY_INLINE void mix_group(const SkinnyGemm& p, int64_t first) {
  const T* b = static_cast<const T*>(p.b) + first * p.b_stride;
  for (int64_t i = 0; i < p.m; ++i) {
    Vector weights[kRows];
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) weights[r] = splat(p.a[i][first + r]);
    for_each_vector(p.n, [&](auto at) HWY_ATTR {
      Vector sum = load(p.sums[i], at);
      HWY_UNROLL(8)
      for (int r = 0; r < kRows; ++r) sum = hn::MulAdd(weights[r], load<T>(b + r * p.b_stride, at), sum);
      store(sum, p.sums[i], at);
    });
  }
}

template <typename T>
HWY_FLATTEN void mix_rows(SkinnyGemm gemm) {
  int64_t row = 0;
  for (; row + 8 <= gemm.k; row += 8) mix_group<T, 8>(gemm, row);
  for (; row < gemm.k; ++row) mix_group<T, 1>(gemm, row);
}

/// Adds the dot products of kRows rows of b, from `first` on, with every row of a.
template <typename T, int kRows>
HWY_INLINE void dot_group(const SkinnyGemm& p, int64_t first) {
  const T* b = static_cast<const T*>(p.b) + first * p.b_stride;
  for (int64_t i = 0; i < p.m; ++i) {
    Vector dots[kRows];
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) dots[r] = splat(0);
    for_each_vector(p.k, [&](auto at) HWY_ATTR {
      const Vector a = load(p.a[i], at);
      HWY_UNROLL(8)
      for (int r = 0; r < kRows; ++r) dots[r] = hn::MulAdd(a, load<T>(b + r * p.b_stride, at), dots[r]);
    });
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) p.sums[i][first + r] += hn::ReduceSum(kF32, dots[r]);
  }
}

template <typename T>
HWY_FLATTEN void dot_rows(SkinnyGemm gemm) {
  int64_t row = 0;
  for (; row + 8 <= gemm.n; row += 8) dot_group<T, 8>(gemm, row);
  for (; row < gemm.n; ++row) dot_group<T, 1>(gemm, row);
}

/// How a SmallGemm of f32 is summed.
struct FloatTerms {
  /// Of c at once. Six fill 16 registers.
  static constexpr int kRows = 6;

  static HWY_INLINE Vector add_product(Vector a, Vector b, Vector sum) { return hn::MulAdd(a, b, sum); }
};

/// Computes kRows rows of c, two vectors' width at a time, with all their sums in registers.
template <typename Terms, int kRows>
HWY_INLINE void multiply_rows(const SmallGemm& p, int64_t first) {
  const int64_t row_step = p.transpose_a ? 1 : p.a.stride;
  const int64_t depth_step = p.transpose_a ? p.a.stride : 1;
  for (int64_t column = 0; column < p.n; column += 2 * kLanes) {
    const Whole left{column};
    const Whole right{column + kLanes};
    Vector sums[kRows][2];
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      sums[r][0] = p.accumulate ? load(p.c[first + r], left) : splat(0);
      sums[r][1] = p.accumulate ? load(p.c[first + r], right) : splat(0);
    }
    const float* a = p.a.data + first * row_step;
    for (int64_t l = 0; l < p.k; ++l, a += depth_step) {
      const Vector b_left = load(p.b[l], left);
      const Vector b_right = load(p.b[l], right);
      HWY_UNROLL(8)
      for (int r = 0; r < kRows; ++r) {
        const Vector factor = splat(a[r * row_step]);
        sums[r][0] = Terms::add_product(factor, b_left, sums[r][0]);
        sums[r][1] = Terms::add_product(factor, b_right, sums[r][1]);
      }
    }
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      store(hn::Mul(sums[r][0], splat(p.factor)), p.c[first + r], left);
      store(hn::Mul(sums[r][1], splat(p.factor)), p.c[first + r], right);
    }
  }
}

template <typename Terms>
HWY_FLATTEN void multiply(SmallGemm gemm) {
  static_assert(kQueryBlock % (2 * kLanes) == 0);
  constexpr int kRows = Terms::kRows;
  int64_t row = 0;
  // Eight rows go faster as four and four than as six and two.
  for (; row + kRows <= gemm.m && row + kRows + 2 != gemm.m; row += kRows) multiply_rows<Terms, kRows>(gemm, row);
  for (; row + 4 <= gemm.m; row += 4) multiply_rows<Terms, 4>(gemm, row);
  for (; row < gemm.m; ++row) multiply_rows<Terms, 1>(gemm, row);
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
