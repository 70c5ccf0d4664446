// The sizes of gradients, and what clipping needs in f64.

#if defined(WHELP_CPU_SIMD_CLIP_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_CLIP_INL_H
#undef WHELP_CPU_SIMD_CLIP_INL_H
#else
#define WHELP_CPU_SIMD_CLIP_INL_H
#endif

#include "backends/cpu/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

HWY_FLATTEN inline Magnitudes measure(const float* x, int64_t count) {
  F64Squares squares;
  Vector largest = splat(0);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector value = load(x, at);
    squares.add(value);
    largest = hn::Max(largest, hn::Abs(value));
  });
  return {squares.total(), hn::ReduceMax(kF32, largest)};
}

/// Calls visit(index, how many) along a row of f64.
template <typename Visitor>
HWY_INLINE void for_each_f64_vector(int64_t count, Visitor visit) {
  constexpr int64_t kF64Lanes = hn::MaxLanes(kF64);
  int64_t index = 0;
  for (; index + kF64Lanes <= count; index += kF64Lanes) visit(index, kF64Lanes);
  if (index < count) visit(index, count - index);
}

HWY_FLATTEN inline double squares_f64(const double* x, double factor, int64_t count) {
  auto squares = hn::Zero(kF64);
  for_each_f64_vector(count, [&](int64_t index, size_t lanes) HWY_ATTR {
    const auto value = hn::Mul(hn::LoadN(kF64, x + index, lanes), hn::Set(kF64, factor));
    squares = hn::MulAdd(value, value, squares);
  });
  return hn::ReduceSum(kF64, squares);
}

HWY_FLATTEN inline void scale_f64(double* x, double factor, int64_t count) {
  for_each_f64_vector(count, [&](int64_t index, size_t lanes) HWY_ATTR {
    hn::StoreN(hn::Mul(hn::LoadN(kF64, x + index, lanes), hn::Set(kF64, factor)), kF64, x + index, lanes);
  });
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
