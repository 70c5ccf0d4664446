// The passes of sampling over a row of logits.

#if defined(WHELP_CPU_SIMD_SAMPLING_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_SAMPLING_INL_H
#undef WHELP_CPU_SIMD_SAMPLING_INL_H
#else
#define WHELP_CPU_SIMD_SAMPLING_INL_H
#endif

#include <algorithm>
#include <numbers>

#include "backends/cpu/simd/decoding.h"
#include "backends/cpu/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

HWY_FLATTEN inline bool block_tops(const float* logits, int64_t count, float* tops) {
  auto broken = hn::MaskFalse(kF32);
  for (int64_t first = 0; first < count; first += kLogitBlock) {
    Vector top = splat(kMinusInfinity);
    for_each_vector(std::min(kLogitBlock, count - first), [&](auto at) HWY_ATTR {
      const Vector logit = padded(load(logits + first, at), kMinusInfinity, at);
      broken = hn::Or(broken, hn::IsNaN(logit));
      top = hn::Max(top, logit);
    });
    *tops++ = hn::ReduceMax(kF32, top);
  }
  return hn::AllFalse(kF32, broken);
}

/// −∞ for tokens that are not candidates.
template <typename Place>
HWY_INLINE Vector log_weights(const Candidates& candidates, int64_t begin, Place at) {
  const Vector logit = load(candidates.logits + begin, at);
  const Vector scaled = hn::Mul(hn::Sub(logit, splat(candidates.top)), splat(candidates.coldness));
  return padded(hn::IfThenElse(hn::Lt(logit, splat(candidates.least)), splat(kMinusInfinity), scaled), kMinusInfinity,
                at);
}

HWY_FLATTEN inline float total_weight(const Candidates& candidates, int64_t begin, int64_t end) {
  Vector sum = splat(0);
  for_each_vector(end - begin,
                  [&](auto at) HWY_ATTR { sum = hn::Add(sum, exp_bounded(log_weights(candidates, begin, at))); });
  return hn::ReduceSum(kF32, sum);
}

/// No less than GumbelNoise, without a logarithm. The noise of a uniform u is below −ln u, and close to it where it is
/// large; and the bits of a float, read as an integer, are a line that runs just under its log₂.
HWY_INLINE Vector noise_bound(Bits counter, Bits salt) {
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  constexpr float kRounding = 1e-3F;
  const Vector scaled_uniform = hn::ConvertTo(kF32, hn::BitCast(kI32, hn::ShiftRight<1>(scrambled(counter, salt))));
  const Vector bits = hn::ConvertTo(kF32, hn::BitCast(kI32, scaled_uniform));
  return hn::NegMulAdd(bits, splat(kLn2 * 0x1p-23F), splat((127 + 31) * kLn2 + kRounding));
}

HWY_FLATTEN inline int64_t next_contender(const Candidates& candidates, int64_t begin, int64_t end, GumbelNoise noise,
                                          float score) {
  Bits counter = hn::Iota(kU32, noise.offset + static_cast<uint32_t>(begin));
  const auto first_lane = [&](auto at) HWY_ATTR {
    const Vector bound = hn::Add(log_weights(candidates, 0, at), noise_bound(counter, hn::Set(kU32, noise.salt)));
    counter = hn::Add(counter, hn::Set(kU32, kLanes));
    return hn::FindFirstTrue(kF32, hn::Ge(bound, splat(score)));
  };
  for (; begin + kLanes <= end; begin += kLanes) {
    if (const int64_t lane = first_lane(Whole{begin}); HWY_UNLIKELY(lane >= 0)) return begin + lane;
  }
  const int64_t lane = begin < end ? first_lane(Tail{begin, static_cast<size_t>(end - begin)}) : -1;
  return lane >= 0 ? begin + lane : end;
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
