// The scalar functions of formulas, over the whole range of f32, and the reductions of a row.

#if defined(WHELP_CPU_SIMD_PRIMITIVES_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_PRIMITIVES_INL_H
#undef WHELP_CPU_SIMD_PRIMITIVES_INL_H
#else
#define WHELP_CPU_SIMD_PRIMITIVES_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>

#include "backends/cpu/simd/elementwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

HWY_INLINE Vector nan_where_given(Vector x, Vector result) { return hn::IfThenElse(hn::IsNaN(x), x, result); }

/// As the square of e^(x / 2), which overflows where it should.
HWY_INLINE Vector exponential(Vector x) {
  const Vector root = exp_bounded(hn::Mul(hn::IfThenElse(hn::Gt(x, splat(170)), splat(170), x), splat(0.5F)));
  return hn::Mul(root, root);
}

HWY_INLINE Vector logarithm(Vector x) {
  const Vector finite = hn::IfThenElse(hn::IsFinite(x), hn::Log(kF32, x), x);
  const Vector of_the_rest = hn::IfThenElse(hn::Eq(x, splat(0)), splat(kMinusInfinity), hn::NaN(kF32));
  return hn::IfThenElse(hn::Gt(x, splat(0)), finite, of_the_rest);
}

HWY_INLINE Vector hyperbolic_tangent(Vector x) { return nan_where_given(x, hn::Tanh(kF32, x)); }

/// Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
HWY_INLINE Vector error_function(Vector x) {
  const Vector t = hn::Div(splat(1), hn::MulAdd(hn::Abs(x), splat(0.3275911F), splat(1)));
  Vector series = splat(1.061405429F);
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = hn::MulAdd(series, t, splat(term));
  }
  return hn::CopySign(hn::NegMulAdd(hn::Mul(series, t), exp_bounded(hn::Neg(hn::Mul(x, x))), splat(1)), x);
}

HWY_FLATTEN inline void apply(Scalar function, const float* a, const float* b, const float* c, float* y,
                              int64_t count) {
  const auto unary = [&](auto f)
                         HWY_ATTR { for_each_vector(count, [&](auto at) HWY_ATTR { store(f(load(a, at)), y, at); }); };
  const auto binary = [&](auto f) HWY_ATTR {
    for_each_vector(count, [&](auto at) HWY_ATTR { store(f(load(a, at), load(b, at)), y, at); });
  };
  // These are rare, and the vector forms have too small a range.
  const auto one_by_one = [&](auto f) HWY_ATTR {
    for (int64_t i = 0; i < count; ++i) y[i] = f(i);
  };
  switch (function) {
    case Scalar::identity:
    case Scalar::stop_gradient: return unary([](Vector x) HWY_ATTR { return x; });
    case Scalar::add: return binary([](Vector u, Vector v) HWY_ATTR { return hn::Add(u, v); });
    case Scalar::subtract: return binary([](Vector u, Vector v) HWY_ATTR { return hn::Sub(u, v); });
    case Scalar::multiply: return binary([](Vector u, Vector v) HWY_ATTR { return hn::Mul(u, v); });
    case Scalar::divide: return binary([](Vector u, Vector v) HWY_ATTR { return hn::Div(u, v); });
    case Scalar::pow: return one_by_one([&](int64_t i) { return std::pow(a[i], b[i]); });
    case Scalar::maximum:
      return binary([](Vector u, Vector v) HWY_ATTR { return nan_where_given(u, hn::IfThenElse(hn::Gt(u, v), u, v)); });
    case Scalar::minimum:
      return binary([](Vector u, Vector v) HWY_ATTR { return nan_where_given(u, hn::IfThenElse(hn::Lt(u, v), u, v)); });
    case Scalar::greater:
      return binary([](Vector u, Vector v) HWY_ATTR { return hn::IfThenElseZero(hn::Gt(u, v), splat(1)); });
    case Scalar::where:
      return for_each_vector(count, [&](auto at) HWY_ATTR {
        store(hn::IfThenElse(hn::Eq(load(a, at), splat(0)), load(c, at), load(b, at)), y, at);
      });
    case Scalar::abs: return unary([](Vector x) HWY_ATTR { return hn::Abs(x); });
    case Scalar::exp: return unary([](Vector x) HWY_ATTR { return exponential(x); });
    case Scalar::log: return unary([](Vector x) HWY_ATTR { return logarithm(x); });
    case Scalar::sqrt: return unary([](Vector x) HWY_ATTR { return hn::Sqrt(x); });
    case Scalar::rsqrt: return unary([](Vector x) HWY_ATTR { return hn::Div(splat(1), hn::Sqrt(x)); });
    case Scalar::tanh: return unary([](Vector x) HWY_ATTR { return hyperbolic_tangent(x); });
    case Scalar::sigmoid: return unary([](Vector x) HWY_ATTR { return sigmoid(x).value; });
    case Scalar::erf: return unary([](Vector x) HWY_ATTR { return error_function(x); });
    case Scalar::sin: return one_by_one([&](int64_t i) { return std::sin(a[i]); });
    case Scalar::cos: return one_by_one([&](int64_t i) { return std::cos(a[i]); });
  }
}

template <typename T>
HWY_FLATTEN float reduce(const void* x, bool is_max, int64_t count) {
  Vector tops = splat(kMinusInfinity);
  Vector sums = splat(0);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    tops = hn::Max(tops, padded(load<T>(x, at), kMinusInfinity, at));
    sums = hn::Add(sums, load<T>(x, at));
  });
  return is_max ? hn::ReduceMax(kF32, tops) : hn::ReduceSum(kF32, sums);
}

template <typename T>
HWY_FLATTEN void soft_cap(const void* x, float cap, float* y, float* slopes, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector share = hyperbolic_tangent(hn::Mul(load<T>(x, at), splat(1 / cap)));
    store(hn::Mul(share, splat(cap)), y, at);
    store(hn::NegMulAdd(share, share, splat(1)), slopes, at);
  });
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
