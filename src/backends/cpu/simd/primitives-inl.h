// The scalar functions of formulas, over the whole range of f32, and the reductions of a row.

#if defined(WHELP_CPU_SIMD_PRIMITIVES_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_PRIMITIVES_INL_H
#undef WHELP_CPU_SIMD_PRIMITIVES_INL_H
#else
#define WHELP_CPU_SIMD_PRIMITIVES_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <utility>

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

/// For the functions that are rare, and whose vector forms have too small a range.
HWY_NOINLINE inline Vector lane_by_lane(Scalar function, Vector a, Vector b) {
  std::array<float, kLanes> x;
  std::array<float, kLanes> y;
  store(a, x.data(), Whole{0});
  store(b, y.data(), Whole{0});
  for (int lane = 0; lane < kLanes; ++lane) {
    const float own = x[lane];
    y[lane] = function == Scalar::pow   ? std::pow(own, y[lane])
              : function == Scalar::sin ? std::sin(own)
                                        : std::cos(own);
  }
  return load(y.data(), Whole{0});
}

/// Some vectors on their way through a formula. The latest result stays in registers, which spares most stores.
class FormulaBlock {
 public:
  static constexpr int kVectors = 8;
  static_assert(kFormulaBlock % (kVectors * kLanes) == 0);

  HWY_INLINE FormulaBlock(float* const* places, int64_t first) : places_(places), first_(first) {
    for_each([&](int i) HWY_ATTR { latest_[i] = splat(0); });
  }

  HWY_INLINE void run(const FormulaStep& step) {
    compute(step);
    if (step.result == FormulaStep::kInRegisters) return;
    float* target = places_[step.result] + first_;
    for_each([&](int i) HWY_ATTR { store(latest_[i], target, Whole{i * kLanes}); });
  }

 private:
  template <typename Visitor>
  HWY_INLINE static void for_each(Visitor visit) {
    [&]<int... kIndices>(std::integer_sequence<int, kIndices...>)
        HWY_ATTR { (visit(kIndices), ...); }(std::make_integer_sequence<int, kVectors>());
  }

  HWY_INLINE void fetch(int place) {
    if (place != FormulaStep::kInRegisters) with(place, [](Vector, Vector x) HWY_ATTR { return x; });
  }
  /// latest = f(latest, what is at the place)
  template <typename Function>
  HWY_INLINE void with(int place, Function f) {
    const float* other = places_[place] + first_;
    for_each([&](int i) HWY_ATTR {
      hwy::Prefetch(other + 2 * kFormulaBlock + i * kLanes);  // or memory would idle while a block computes
      latest_[i] = f(latest_[i], load(other, Whole{i * kLanes}));
    });
  }

  /// At most one argument is in registers.
  HWY_INLINE void compute(const FormulaStep& step) {
    const auto [a, b, c] = step.arguments;
    const auto unary = [&](auto f) HWY_ATTR {
      fetch(a);
      for_each([&](int i) HWY_ATTR { latest_[i] = f(latest_[i]); });
    };
    const auto binary = [&](auto f) HWY_ATTR {
      if (b == FormulaStep::kInRegisters) return with(a, [&](Vector v, Vector u) HWY_ATTR { return f(u, v); });
      fetch(a);
      with(b, f);
    };
    switch (step.function) {
      case Scalar::identity:
      case Scalar::stop_gradient: return fetch(a);
      case Scalar::add: return binary([](Vector u, Vector v) HWY_ATTR { return hn::Add(u, v); });
      case Scalar::subtract: return binary([](Vector u, Vector v) HWY_ATTR { return hn::Sub(u, v); });
      case Scalar::multiply: return binary([](Vector u, Vector v) HWY_ATTR { return hn::Mul(u, v); });
      case Scalar::divide: return binary([](Vector u, Vector v) HWY_ATTR { return hn::Div(u, v); });
      case Scalar::pow: return binary([](Vector u, Vector v) HWY_ATTR { return lane_by_lane(Scalar::pow, u, v); });
      case Scalar::maximum:
        return binary([](Vector u, Vector v)
                          HWY_ATTR { return nan_where_given(u, hn::IfThenElse(hn::Gt(u, v), u, v)); });
      case Scalar::minimum:
        return binary([](Vector u, Vector v)
                          HWY_ATTR { return nan_where_given(u, hn::IfThenElse(hn::Lt(u, v), u, v)); });
      case Scalar::greater:
        return binary([](Vector u, Vector v) HWY_ATTR { return hn::IfThenElseZero(hn::Gt(u, v), splat(1)); });
      case Scalar::where:
        fetch(a);
        return for_each([&](int i) HWY_ATTR {
          const Whole at{first_ + i * kLanes};
          latest_[i] = hn::IfThenElse(hn::Eq(latest_[i], splat(0)), load(places_[c], at), load(places_[b], at));
        });
      case Scalar::abs: return unary([](Vector x) HWY_ATTR { return hn::Abs(x); });
      case Scalar::exp: return unary([](Vector x) HWY_ATTR { return exponential(x); });
      case Scalar::log: return unary([](Vector x) HWY_ATTR { return logarithm(x); });
      case Scalar::sqrt: return unary([](Vector x) HWY_ATTR { return hn::Sqrt(x); });
      case Scalar::rsqrt: return unary([](Vector x) HWY_ATTR { return hn::Div(splat(1), hn::Sqrt(x)); });
      case Scalar::tanh: return unary([](Vector x) HWY_ATTR { return hyperbolic_tangent(x); });
      case Scalar::sigmoid: return unary([](Vector x) HWY_ATTR { return sigmoid(x).value; });
      case Scalar::erf: return unary([](Vector x) HWY_ATTR { return error_function(x); });
      case Scalar::sin:
      case Scalar::cos: return unary([&](Vector x) HWY_ATTR { return lane_by_lane(step.function, x, x); });
    }
  }

  float* const* places_;
  int64_t first_;
  Vector latest_[kVectors];
};

HWY_FLATTEN inline void evaluate(std::span<const FormulaStep> steps, float* const* places, int64_t count) {
  for (int64_t first = 0; first < count; first += FormulaBlock::kVectors * kLanes) {
    FormulaBlock block(places, first);
    for (const FormulaStep& step : steps) block.run(step);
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
