// The update rules.

#if defined(WHELP_CPU_SIMD_OPTIMIZER_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_OPTIMIZER_INL_H
#undef WHELP_CPU_SIMD_OPTIMIZER_INL_H
#else
#define WHELP_CPU_SIMD_OPTIMIZER_INL_H
#endif

#include "backends/cpu/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

template <typename Place>
HWY_INLINE Vector gradient(const UpdateRow& row, Place at) {
  return hn::Mul(load(row.gradient, at), splat(row.gradient_factor));
}

HWY_INLINE Vector averaged(Averaging averaging, Vector average, Vector x) {
  return hn::MulAdd(x, splat(averaging.take), hn::Mul(average, splat(averaging.keep)));
}

/// x + decay · weight
HWY_INLINE Vector with_decay(Vector x, const UpdateRow& row, Vector weight) {
  return hn::MulAdd(weight, splat(row.decay), x);
}

template <typename Place>
HWY_INLINE void store_step(Vector weight, Vector direction, const UpdateRow& row, Place at) {
  store(hn::NegMulAdd(direction, splat(row.lr), weight), row.weight, at);
}

HWY_INLINE Vector adam_direction(const AdamMoments& moments, Vector m, Vector v) {
  return hn::Div(hn::Mul(m, splat(moments.m_scale)),
                 hn::MulAdd(hn::Sqrt(v), splat(moments.v_scale), splat(moments.epsilon)));
}

/// Updates m and v, and returns the direction.
template <typename Place>
HWY_INLINE Vector advance(const AdamMoments& moments, const UpdateRow& row, Place at) {
  const Vector g = gradient(row, at);
  const Vector m = averaged(moments.m, load(row.m, at), g);
  const Vector v = averaged(moments.v, load(row.v, at), hn::Mul(g, g));
  store(m, row.m, at);
  store(v, row.v, at);
  return adam_direction(moments, m, v);
}

HWY_FLATTEN inline void adamw(AdamMoments moments, UpdateRow row) {
  for_each_vector(row.count, [&](auto at) HWY_ATTR {
    const Vector weight = load(row.weight, at);
    store_step(weight, with_decay(advance(moments, row, at), row, weight), row, at);
  });
}

HWY_FLATTEN inline void sgd(Momentum momentum, UpdateRow row) {
  const Averaging averaging = momentum.is_first ? Averaging{0, 1} : momentum.m;
  for_each_vector(row.count, [&](auto at) HWY_ATTR {
    const Vector weight = load(row.weight, at);
    const Vector g = with_decay(gradient(row, at), row, weight);
    Vector direction = g;
    if (row.m != nullptr) {
      const Vector m = averaged(averaging, load(row.m, at), g);
      store(m, row.m, at);
      direction = momentum.nesterov ? averaged(momentum.m, m, g) : m;
    }
    store_step(weight, direction, row, at);
  });
}

HWY_FLATTEN inline void adagrad(float epsilon, UpdateRow row) {
  for_each_vector(row.count, [&](auto at) HWY_ATTR {
    const Vector weight = load(row.weight, at);
    const Vector g = with_decay(gradient(row, at), row, weight);
    const Vector v = hn::MulAdd(g, g, load(row.v, at));
    store(v, row.v, at);
    store_step(weight, hn::Div(g, hn::Add(hn::Sqrt(v), splat(epsilon))), row, at);
  });
}

HWY_FLATTEN inline LambSquares lamb_moments(AdamMoments moments, UpdateRow row) {
  Vector weights = splat(0);
  Vector updates = splat(0);
  for_each_vector(row.count, [&](auto at) HWY_ATTR {
    const Vector weight = load(row.weight, at);
    const Vector update = with_decay(advance(moments, row, at), row, weight);
    weights = hn::MulAdd(weight, weight, weights);
    updates = hn::MulAdd(update, update, updates);
  });
  return {hn::ReduceSum(kF32, weights), hn::ReduceSum(kF32, updates)};
}

HWY_FLATTEN inline void lamb_weights(AdamMoments moments, UpdateRow row) {
  for_each_vector(row.count, [&](auto at) HWY_ATTR {
    const Vector weight = load(row.weight, at);
    store_step(weight, with_decay(adam_direction(moments, load(row.m, at), load(row.v, at)), row, weight), row, at);
  });
}

HWY_FLATTEN inline double muon_momentum(Momentum momentum, UpdateRow row) {
  F64Squares squares;
  for_each_vector(row.count, [&](auto at) HWY_ATTR {
    const Vector g = gradient(row, at);
    const Vector m = averaged(momentum.m, load(row.m, at), g);
    store(m, row.m, at);
    squares.add(momentum.nesterov ? averaged(momentum.m, m, g) : m);
  });
  return squares.total();
}

template <typename T>
HWY_FLATTEN void muon_direction(Momentum momentum, UpdateRow row, float factor, void* y) {
  for_each_vector(row.count, [&](auto at) HWY_ATTR {
    const Vector m = load(row.m, at);
    store<T>(hn::Mul(momentum.nesterov ? averaged(momentum.m, m, gradient(row, at)) : m, splat(factor)), y, at);
  });
}

template <typename T>
HWY_FLATTEN void descend(const void* direction, float gain, UpdateRow row) {
  for_each_vector(row.count, [&](auto at) HWY_ATTR {
    const Vector weight = load(row.weight, at);
    store_step(weight, with_decay(hn::Mul(load<T>(direction, at), splat(gain)), row, weight), row, at);
  });
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
