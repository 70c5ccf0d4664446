// What the routines are written in: vectors of f32, loops over rows of either storage type, exp and dropout.

#if defined(WHELP_CPU_SIMD_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_LANES_INL_H
#undef WHELP_CPU_SIMD_LANES_INL_H
#else
#define WHELP_CPU_SIMD_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <limits>

#include "backends/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF32;
constexpr hn::RebindToSigned<decltype(kF32)> kI32;
constexpr hn::RebindToUnsigned<decltype(kF32)> kU32;
constexpr hn::ScalableTag<double> kF64;
constexpr int64_t kLanes = hn::MaxLanes(kF32);
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

using Vector = hn::Vec<decltype(kF32)>;
using Bits = hn::Vec<decltype(kU32)>;

HWY_INLINE Vector splat(float value) { return hn::Set(kF32, value); }

HWY_INLINE Vector widened(Vector value) { return value; }
template <typename Narrow>
HWY_INLINE Vector widened(Narrow value) {
  return hn::PromoteTo(kF32, value);
}

template <typename T>
HWY_INLINE auto narrowed(Vector value) {
  if constexpr (hwy::IsSame<T, float>()) {
    return value;
  } else {
    return hn::DemoteTo(hn::Rebind<T, decltype(kF32)>(), value);
  }
}

/// A vector's place in a row.
struct Whole {
  int64_t index;
};

/// The place of a row's last elements, too few to fill a vector. The other lanes load as 0.
struct Tail {
  int64_t index;
  size_t count;
};

template <typename T, typename Place>
HWY_INLINE auto load_stored(const void* row, Place at) {
  const hn::Rebind<T, decltype(kF32)> tag;
  if constexpr (hwy::IsSame<Place, Tail>()) {
    return hn::LoadN(tag, static_cast<const T*>(row) + at.index, at.count);
  } else {
    return hn::LoadU(tag, static_cast<const T*>(row) + at.index);
  }
}

template <typename T = float, typename Place>
HWY_INLINE Vector load(const void* row, Place at) {
  return widened(load_stored<T>(row, at));
}

template <typename T = float, typename Place>
HWY_INLINE void store(Vector value, void* row, Place at) {
  const hn::Rebind<T, decltype(kF32)> tag;
  if constexpr (hwy::IsSame<Place, Tail>()) {
    hn::StoreN(narrowed<T>(value), tag, static_cast<T*>(row) + at.index, at.count);
  } else {
    hn::StoreU(narrowed<T>(value), tag, static_cast<T*>(row) + at.index);
  }
}

/// Replaces the lanes past the end of the row.
HWY_INLINE Vector padded(Vector value, float, Whole) { return value; }
HWY_INLINE Vector padded(Vector value, float padding, Tail at) {
  return hn::IfThenElse(hn::FirstN(kF32, at.count), value, splat(padding));
}

/// Calls visit(place) along a row. Routines that use it are HWY_FLATTEN, so that their lambdas cost nothing.
template <typename Visitor>
HWY_INLINE void for_each_vector(int64_t count, Visitor visit) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) visit(Whole{index});
  if (index < count) visit(Tail{index, static_cast<size_t>(count - index)});
}

/// A sum of squares in f64, where that of any finite f32 neither overflows nor vanishes.
struct F64Squares {
  HWY_INLINE F64Squares() : lower(hn::Zero(kF64)), upper(hn::Zero(kF64)) {}

  HWY_INLINE void add(Vector x) {
    const auto low = hn::PromoteLowerTo(kF64, x);
    const auto high = hn::PromoteUpperTo(kF64, x);
    lower = hn::MulAdd(low, low, lower);
    upper = hn::MulAdd(high, high, upper);
  }
  [[nodiscard]] HWY_INLINE double total() const { return hn::ReduceSum(kF64, hn::Add(lower, upper)); }

  hn::Vec<decltype(kF64)> lower, upper;
};

/// eˣ for x below 88, with a relative error under 3e-7. NaN stays NaN, and what would be denormal is 0.
/// Softmax and GELU need no more, which spares the steps that a full exp takes for the ends of its range.
HWY_INLINE Vector exp_bounded(Vector x) {
  // Adding 1.5 · 2²³ rounds x / ln 2 to a whole n, and leaves n + 127, the exponent of 2ⁿ, in the lowest bits.
  const Vector shifter = splat(0x1.8p23F + 127);
  const Vector shifted = hn::MulAdd(x, splat(1.44269504F), shifter);
  const Vector n = hn::Sub(shifted, shifter);
  const Vector power = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, shifted)));
  // ln 2 in two parts, of which the first has so few bits that its product with n is exact.
  const Vector r = hn::NegMulAdd(n, splat(1.42860682e-6F), hn::NegMulAdd(n, splat(0.693145752F), x));
  // Taylor's series, as a tree that is half as deep as Horner's chain.
  const Vector r2 = hn::Mul(r, r);
  const Vector middle = hn::MulAdd(r, splat(1.F / 6), splat(1.F / 2));
  const Vector high = hn::MulAdd(r2, splat(1.F / 720), hn::MulAdd(r, splat(1.F / 120), splat(1.F / 24)));
  const Vector series = hn::MulAdd(hn::MulAdd(high, r2, middle), r2, hn::Add(r, splat(1)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87)), hn::Mul(series, power));
}

/// scramble(), of counters to which the offset has been added.
HWY_INLINE Bits scrambled(Bits counter, Bits salt) {
  Bits x = hn::Mul(hn::Xor(counter, hn::ShiftRight<17>(counter)), hn::Set(kU32, 0xed5ad4bbU));
  x = hn::Mul(hn::Xor3(x, hn::ShiftRight<11>(x), salt), hn::Set(kU32, 0xac4c1b51U));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), hn::Set(kU32, 0x31848babU));
  return hn::Xor(x, hn::ShiftRight<14>(x));
}

/// `scale` in the lanes where DropoutRow::keeps, and 0 in the others. `counter` is the column plus the row's offset.
HWY_INLINE Vector dropout_factor(Bits counter, Bits salt, uint32_t threshold, float scale) {
  const Bits x = scrambled(counter, salt);
  return hn::IfThenZeroElse(hn::RebindMask(kF32, hn::Lt(x, hn::Set(kU32, threshold))), splat(scale));
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
