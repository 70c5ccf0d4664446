// From floats to codes and back, with the arithmetic of core/low_bit.h.

#if defined(WHELP_CPU_SIMD_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_CODES_INL_H
#undef WHELP_CPU_SIMD_CODES_INL_H
#else
#define WHELP_CPU_SIMD_CODES_INL_H
#endif

#include <algorithm>

#include "backends/cpu/simd/lanes-inl.h"
#include "backends/cpu/simd/neurons.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

template <typename T, typename Place>
HWY_INLINE Vector load_integers(const T* row, Place at) {
  const hn::Rebind<T, decltype(kF32)> tag;
  hn::Vec<decltype(tag)> stored;
  if constexpr (hwy::IsSame<Place, Tail>()) {
    stored = hn::LoadN(tag, row + at.index, at.count);
  } else {
    stored = hn::LoadU(tag, row + at.index);
  }
  if constexpr (hwy::IsSame<T, int32_t>()) {
    return hn::ConvertTo(kF32, stored);
  } else {
    return hn::ConvertTo(kF32, hn::PromoteTo(kI32, stored));
  }
}

template <typename Place>
HWY_INLINE void store_codes(hn::Vec<decltype(kI32)> codes, int8_t* row, Place at) {
  const hn::Rebind<int8_t, decltype(kF32)> tag;
  if constexpr (hwy::IsSame<Place, Tail>()) {
    hn::StoreN(hn::DemoteTo(tag, codes), tag, row + at.index, at.count);
  } else {
    hn::StoreU(hn::DemoteTo(tag, codes), tag, row + at.index);
  }
}

HWY_INLINE Vector without_nan(Vector x) { return hn::IfThenZeroElse(hn::IsNaN(x), x); }

template <typename T>
HWY_FLATTEN float largest_magnitude(const void* x, int64_t count) {
  // As integers, so that a NaN is the largest.
  auto largest = hn::Zero(kI32);
  for_each_vector(count,
                  [&](auto at) HWY_ATTR { largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(load<T>(x, at)))); });
  return hwy::BitCastScalar<float>(hn::ReduceMax(kI32, largest));
}

HWY_FLATTEN inline AbsoluteValues absolute_values(const float* x, int64_t count) {
  auto sum = hn::Zero(kF64);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector magnitude = hn::Abs(load(x, at));
    sum = hn::Add(sum, hn::Add(hn::PromoteLowerTo(kF64, magnitude), hn::PromoteUpperTo(kF64, magnitude)));
  });
  return {hn::ReduceSum(kF64, sum), largest_magnitude<float>(x, count)};
}

template <typename T>
HWY_FLATTEN void quantize(const void* x, float scale, CodeRange range, int8_t* codes, int64_t count) {
  if (!(scale > 0)) {
    std::fill_n(codes, count, static_cast<int8_t>(-range.offset()));
    return;
  }
  const Vector lowest = splat(static_cast<float>(range.lowest()));
  const Vector highest = splat(static_cast<float>(range.qmax));
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector steps = hn::Clamp(without_nan(hn::Div(load<T>(x, at), splat(scale))), lowest, highest);
    // Adding the float just below a half, and cutting off, rounds halves away from zero and all else to the nearest.
    const Vector away = hn::Add(steps, hn::CopySignToAbs(splat(0x1.fffffep-2F), steps));
    const auto code = hn::ConvertInRangeTo(kI32, range.as_in_bitnet ? hn::Round(steps) : away);
    store_codes(hn::Sub(code, hn::Set(kI32, range.offset())), codes, at);
  });
}

template <typename T>
HWY_FLATTEN void dequantize(const int8_t* codes, int offset, float scale, void* x, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR {
    store<T>(hn::Mul(hn::Add(load_integers(codes, at), splat(static_cast<float>(offset))), splat(scale)), x, at);
  });
}

template <typename T>
HWY_FLATTEN void scale_sums(const int32_t* sums, float scale, const float* column_scales, const float* addend, void* y,
                            int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector value = hn::Mul(load_integers(sums, at), hn::Mul(splat(scale), load(column_scales, at)));
    store<T>(addend != nullptr ? hn::Add(value, load(addend, at)) : value, y, at);
  });
}

HWY_FLATTEN inline void pack_blocks(const float* x, int64_t block, int8_t* codes, float* scales, int64_t count) {
  // The scales come first, so that no block's codes wait for the chain of steps to its scale.
  for (int64_t first = 0, index = 0; first < count; first += block, ++index) {
    scales[index] = CodeRange{}.scale_for(largest_magnitude<float>(x + first, std::min(block, count - first)));
  }
  for (int64_t first = 0, index = 0; first < count; first += block, ++index) {
    quantize<float>(x + first, scales[index], {}, codes + first, std::min(block, count - first));
  }
}

HWY_FLATTEN inline void unpack_blocks(const int8_t* codes, const float* scales, int64_t block, float* x,
                                      int64_t count) {
  for (int64_t first = 0; first < count; first += block, ++scales) {
    dequantize<float>(codes + first, 0, *scales, x + first, std::min(block, count - first));
  }
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
