// The gradients' norm and AdamW.

#if defined(WHELP_CPU_SIMD_OPTIMIZER_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_OPTIMIZER_INL_H
#undef WHELP_CPU_SIMD_OPTIMIZER_INL_H
#else
#define WHELP_CPU_SIMD_OPTIMIZER_INL_H
#endif

#include "backends/cpu/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

HWY_FLATTEN inline float sum_of_squares(const float* x, int64_t count) {
  // Two sums in turn, so that each addition need not wait for the last.
  Vector sum = splat(0);
  Vector other = splat(0);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector value = load(x, at);
    const Vector next = hn::MulAdd(value, value, other);
    other = sum;
    sum = next;
  });
  return hn::ReduceSum(kF32, hn::Add(sum, other));
}

HWY_FLATTEN inline void adamw(AdamWStep step, const float* gradient, float* weight, float* m, float* v, int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector g = hn::Mul(load(gradient, at), splat(step.gradient_factor));
    const Vector new_m = hn::MulAdd(g, splat(step.one_minus_beta1), hn::Mul(load(m, at), splat(step.beta1)));
    const Vector new_v =
        hn::MulAdd(hn::Mul(g, splat(step.one_minus_beta2)), g, hn::Mul(load(v, at), splat(step.beta2)));
    const Vector direction = hn::Div(new_m, hn::MulAdd(hn::Sqrt(new_v), splat(step.v_scale), splat(step.epsilon)));
    const Vector old = load(weight, at);
    store(hn::Sub(old, hn::MulAdd(direction, splat(step.rate), hn::Mul(old, splat(step.decay)))), weight, at);
    store(new_m, m, at);
    store(new_v, v, at);
  });
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
