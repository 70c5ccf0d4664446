// Conversions, sums, dropout, activations and rotary positions.

#if defined(WHELP_CPU_SIMD_ELEMENTWISE_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_ELEMENTWISE_INL_H
#undef WHELP_CPU_SIMD_ELEMENTWISE_INL_H
#else
#define WHELP_CPU_SIMD_ELEMENTWISE_INL_H
#endif

#include <numbers>

#include "backends/cpu/simd/lanes-inl.h"
#include "core/small_floats.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

template <typename T>
HWY_FLATTEN void widen(const void* x, float* y, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR { store(load<T>(x, at), y, at); });
}

template <typename T>
HWY_FLATTEN void narrow(const float* x, float factor, void* y, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR { store<T>(hn::Mul(load(x, at), splat(factor)), y, at); });
}

/// Elsewhere Highway emulates f16, and promises nothing for infinities and NaN.
constexpr bool kConvertsF16 = (HWY_TARGET & (HWY_AVX3 | HWY_AVX2 | HWY_ALL_NEON)) != 0;

inline void widen_f16(const void* x, float* y, int64_t count) {
  if constexpr (kConvertsF16) return widen<hwy::float16_t>(x, y, count);
  for (int64_t i = 0; i < count; ++i) y[i] = static_cast<const F16*>(x)[i].value();
}

inline void narrow_f16(const float* x, float factor, void* y, int64_t count) {
  if constexpr (kConvertsF16) return narrow<hwy::float16_t>(x, factor, y, count);
  for (int64_t i = 0; i < count; ++i) static_cast<F16*>(y)[i] = F16::from(x[i] * factor);
}

template <typename T>
HWY_FLATTEN void add(const void* a, const void* b, void* y, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR { store<T>(hn::Add(load<T>(a, at), load<T>(b, at)), y, at); });
}

template <typename T>
HWY_FLATTEN void multiply_elements(const void* a, const void* b, void* y, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR { store<T>(hn::Mul(load<T>(a, at), load<T>(b, at)), y, at); });
}

template <typename T>
HWY_FLATTEN void blend(const float* x, float factor, const void* addend, float addend_factor, void* y, int64_t count) {
  if (addend == nullptr) return narrow<T>(x, factor, y, count);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    store<T>(hn::MulAdd(load(x, at), splat(factor), hn::Mul(load<T>(addend, at), splat(addend_factor))), y, at);
  });
}

template <typename T>
HWY_FLATTEN void add_to(const void* x, float* sums, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR { store(hn::Add(load(sums, at), load<T>(x, at)), sums, at); });
}

template <typename T>
HWY_FLATTEN void dropout(const void* x, DropoutRow mask, float scale, const void* residual, void* y, int64_t count) {
  Bits counter = hn::Add(hn::Iota(kU32, 0), hn::Set(kU32, mask.offset));
  for_each_vector(count, [&](auto at) HWY_ATTR {
    Vector value = hn::Mul(load<T>(x, at), dropout_factor(counter, hn::Set(kU32, mask.salt), mask.threshold, scale));
    if (residual != nullptr) value = hn::Add(widened(narrowed<T>(value)), load<T>(residual, at));
    store<T>(value, y, at);
    counter = hn::Add(counter, hn::Set(kU32, kLanes));
  });
}

/// What an activation multiplies x by, and its derivative.
struct Gate {
  Vector value;
  Vector slope;
};

/// Going through exp(−|z|) neither overflows nor cancels.
HWY_INLINE Gate sigmoid(Vector z) {
  const Vector odds = exp_bounded(hn::Neg(hn::Abs(z)));
  const Vector larger = hn::Div(splat(1), hn::Add(splat(1), odds));
  const Vector smaller = hn::Mul(odds, larger);
  return {hn::IfNegativeThenElse(z, smaller, larger), hn::Mul(smaller, larger)};
}

/// GELU(x) = x · σ(z), with z = x · (kLinear + kCubic · x²).
HWY_INLINE Gate gelu_gate(Vector x) {
  constexpr float kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr float kCubic = kLinear * 0.044715F;
  // The gate is exactly 0 or 1 long before this limit, which keeps dz / dx finite.
  const Vector square = hn::Min(hn::Mul(x, x), splat(1e4F));
  const Gate gate = sigmoid(hn::Mul(x, hn::MulAdd(square, splat(kCubic), splat(kLinear))));
  return {gate.value, hn::Mul(gate.slope, hn::MulAdd(square, splat(3 * kCubic), splat(kLinear)))};
}

template <typename T>
HWY_FLATTEN void gelu(const void* x, void* y, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector value = load<T>(x, at);
    store<T>(hn::Mul(value, gelu_gate(value).value), y, at);
  });
}

template <typename T>
HWY_FLATTEN void gelu_grad(const void* dy, const void* x, void* dx, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector value = load<T>(x, at);
    const Gate gate = gelu_gate(value);
    store<T>(hn::Mul(load<T>(dy, at), hn::MulAdd(value, gate.slope, gate.value)), dx, at);
  });
}

template <typename T>
HWY_FLATTEN void silu_gate(const void* gate, const void* up, void* y, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector x = load<T>(gate, at);
    store<T>(hn::Mul(hn::Mul(x, sigmoid(x).value), load<T>(up, at)), y, at);
  });
}

template <typename T>
HWY_FLATTEN void swiglu(const void* gate_up, float weight, void* y, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector x = load<T>(gate_up, at);
    const Vector up = load<T>(static_cast<const T*>(gate_up) + count, at);
    store<T>(hn::Mul(hn::Mul(x, sigmoid(x).value), hn::Mul(up, splat(weight))), y, at);
  });
}

template <typename T>
HWY_FLATTEN float swiglu_grad(const void* dy, const void* gate_up, float weight, void* dgate_up, int64_t count) {
  Vector dweight = splat(0);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector x = load<T>(gate_up, at);
    const Vector up = load<T>(static_cast<const T*>(gate_up) + count, at);
    const Gate gate = sigmoid(x);
    const Vector gradient = load<T>(dy, at);
    const Vector dup = hn::Mul(gradient, hn::Mul(x, gate.value));
    const Vector dx = hn::Mul(hn::Mul(gradient, up), hn::MulAdd(x, gate.slope, gate.value));
    dweight = hn::MulAdd(dup, up, dweight);
    store<T>(hn::Mul(dx, splat(weight)), dgate_up, at);
    store<T>(hn::Mul(dup, splat(weight)), static_cast<T*>(dgate_up) + count, at);
  });
  return hn::ReduceSum(kF32, dweight);
}

template <typename T>
HWY_FLATTEN void rotate_halves(const void* x, const float* cosines, const float* sines, void* y, int64_t pairs) {
  for_each_vector(pairs, [&](auto at) HWY_ATTR {
    const Vector first = load<T>(x, at);
    const Vector second = load<T>(static_cast<const T*>(x) + pairs, at);
    const Vector cosine = load(cosines, at);
    const Vector sine = load(sines, at);
    store<T>(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), y, at);
    store<T>(hn::MulAdd(first, sine, hn::Mul(second, cosine)), static_cast<T*>(y) + pairs, at);
  });
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
