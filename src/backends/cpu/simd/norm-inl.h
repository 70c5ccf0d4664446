// Layer normalisation of one row, in passes that find it in the L1 cache.

#if defined(WHELP_CPU_SIMD_NORM_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_NORM_INL_H
#undef WHELP_CPU_SIMD_NORM_INL_H
#else
#define WHELP_CPU_SIMD_NORM_INL_H
#endif

#include <cmath>

#include "backends/cpu/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

template <typename T>
HWY_FLATTEN NormStatistics normalize(const void* x, const float* weight, const float* bias, float epsilon,
                                     bool centered, void* y, int64_t count) {
  Vector sum = splat(0);
  if (centered) for_each_vector(count, [&](auto at) HWY_ATTR { sum = hn::Add(sum, load<T>(x, at)); });
  const float mean = hn::ReduceSum(kF32, sum) / static_cast<float>(count);

  Vector squares = splat(0);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector deviation = padded(hn::Sub(load<T>(x, at), splat(mean)), 0, at);
    squares = hn::MulAdd(deviation, deviation, squares);
  });
  const float scale = 1 / std::sqrt(hn::ReduceSum(kF32, squares) / static_cast<float>(count) + epsilon);

  for_each_vector(count, [&](auto at) HWY_ATTR {
    Vector value = hn::Mul(hn::Sub(load<T>(x, at), splat(mean)), splat(scale));
    if (weight != nullptr) value = hn::Mul(value, load(weight, at));
    if (bias != nullptr) value = hn::Add(value, load(bias, at));
    store<T>(value, y, at);
  });
  return {mean, scale};
}

template <typename T>
HWY_FLATTEN void normalize_grad(NormGradRow row, int64_t count) {
  const Vector mean = splat(row.statistics.mean);
  const Vector scale = splat(row.statistics.scale);
  const auto normal_at = [&](auto at) HWY_ATTR { return hn::Mul(hn::Sub(load<T>(row.x, at), mean), scale); };
  const auto weighted = [&](Vector dy, auto at)
                            HWY_ATTR { return row.weight != nullptr ? hn::Mul(dy, load(row.weight, at)) : dy; };

  Vector along_ones = splat(0);
  Vector along_normal = splat(0);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector dy = load<T>(row.dy, at);
    const Vector normal = padded(normal_at(at), 0, at);
    const Vector dnormal = weighted(dy, at);
    along_ones = hn::Add(along_ones, dnormal);
    along_normal = hn::MulAdd(dnormal, normal, along_normal);
    store(hn::MulAdd(dy, normal, load(row.dweight, at)), row.dweight, at);
    store(hn::Add(dy, load(row.dbias, at)), row.dbias, at);
  });
  along_ones = splat(row.centered ? hn::ReduceSum(kF32, along_ones) / static_cast<float>(count) : 0);
  along_normal = splat(hn::ReduceSum(kF32, along_normal) / static_cast<float>(count));

  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector centred = hn::Sub(weighted(load<T>(row.dy, at), at), along_ones);
    Vector dx = hn::Mul(scale, hn::NegMulAdd(normal_at(at), along_normal, centred));
    if (row.add_to_dx) dx = hn::Add(dx, load<T>(row.dx, at));
    store<T>(dx, row.dx, at);
  });
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
