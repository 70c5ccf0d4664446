// Softmax along a row, and down the lanes of a block of attention's queries.

#if defined(WHELP_CPU_SIMD_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_SOFTMAX_INL_H
#undef WHELP_CPU_SIMD_SOFTMAX_INL_H
#else
#define WHELP_CPU_SIMD_SOFTMAX_INL_H
#endif

#include "backends/cpu/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

template <typename T>
HWY_FLATTEN Exponentials exponentiate(const void* x, float* y, int64_t count) {
  // A NaN may be lost here, but it reaches the sum.
  Vector tops = splat(kMinusInfinity);
  for_each_vector(count, [&](auto at) HWY_ATTR { tops = hn::Max(tops, padded(load<T>(x, at), kMinusInfinity, at)); });
  const float top = hn::ReduceMax(kF32, tops);

  Vector sum = splat(0);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector value = exp_bounded(hn::Sub(load<T>(x, at), splat(top)));
    sum = hn::Add(sum, padded(value, 0, at));
    store(value, y, at);
  });
  return {top, hn::ReduceSum(kF32, sum)};
}

/// One vector's worth of a block's queries.
class Queries {
 public:
  HWY_INLINE Queries(const QueryBlock& block, int64_t lane)
      : first_key_(hn::LoadU(kI32, &block.first_key[lane])),
        end_key_(hn::LoadU(kI32, &block.end_key[lane])),
        offset_(hn::LoadU(kU32, &block.offset[lane])),
        salt_(hn::LoadU(kU32, &block.salt[lane])),
        threshold_(block.threshold),
        kept_scale_(block.kept_scale),
        begin_(block.begin),
        end_(block.end),
        lane_(lane) {}

  /// Calls visit(key, the place of its scores).
  template <typename Visitor>
  HWY_INLINE void for_each_key(Visitor visit) const {
    Whole at{lane_};
    for (int32_t key = begin_; key < end_; ++key, at.index += kQueryBlock) visit(key, at);
  }

  /// −∞ for the queries that do not see the key.
  [[nodiscard]] HWY_INLINE Vector masked(Vector scores, int32_t key) const {
    const auto keys = hn::Set(kI32, key);
    const auto seen = hn::AndNot(hn::Lt(keys, first_key_), hn::Lt(keys, end_key_));
    return hn::IfThenElse(hn::RebindMask(kF32, seen), scores, splat(kMinusInfinity));
  }

  [[nodiscard]] HWY_INLINE Vector dropped(Vector values, int32_t key) const {
    if (threshold_ == 0) return values;
    return hn::Mul(values, dropout_factor(hn::Add(offset_, hn::Set(kU32, key)), salt_, threshold_, kept_scale_));
  }

 private:
  hn::Vec<decltype(kI32)> first_key_, end_key_;
  Bits offset_, salt_;
  uint32_t threshold_;
  float kept_scale_;
  int32_t begin_, end_;
  int64_t lane_;
};

HWY_FLATTEN inline void softmax(const QueryBlock& block, float* scores, PerQuery<float>& tops, PerQuery<float>& sums) {
  for (int64_t lane = 0; lane < kQueryBlock; lane += kLanes) {
    const Queries queries(block, lane);
    Vector top = splat(kMinusInfinity);
    queries.for_each_key([&](int32_t key, Whole at) HWY_ATTR {
      const Vector score = queries.masked(load(scores, at), key);
      top = hn::Max(top, score);
      store(score, scores, at);
    });
    Vector sum = splat(0);
    queries.for_each_key([&](int32_t key, Whole at) HWY_ATTR {
      const Vector value = exp_bounded(hn::Sub(load(scores, at), top));
      sum = hn::Add(sum, value);
      store(queries.dropped(value, key), scores, at);
    });
    store(top, tops.data(), Whole{lane});
    store(sum, sums.data(), Whole{lane});
  }
}

/// With p the probabilities, q = dropout(p) and d the gradient of q, the scores' gradient is q · d − p · Σ q · d.
HWY_FLATTEN inline void softmax_grad(const QueryBlock& block, const PerQuery<float>& log_sums, float* scores,
                                     float* gradients) {
  for (int64_t lane = 0; lane < kQueryBlock; lane += kLanes) {
    const Queries queries(block, lane);
    const Vector log_sum = load(log_sums.data(), Whole{lane});
    const Vector kept_scale = splat(block.kept_scale);

    // Between the passes, a negative sign marks a dropped probability, so that its mask is drawn only once.
    Vector mean = splat(0);
    queries.for_each_key([&](int32_t key, Whole at) HWY_ATTR {
      const Vector p = exp_bounded(hn::Sub(queries.masked(load(scores, at), key), log_sum));
      const Vector kept = queries.dropped(p, key);
      mean = hn::MulAdd(kept, load(gradients, at), mean);
      store(hn::IfThenElse(hn::Eq(kept, splat(0)), hn::Neg(p), p), scores, at);
    });
    queries.for_each_key([&](int32_t, Whole at) HWY_ATTR {
      const Vector marked = load(scores, at);
      const Vector kept = hn::IfThenZeroElse(hn::Lt(marked, splat(0)), hn::Mul(marked, kept_scale));
      store(hn::NegMulAdd(hn::Abs(marked), mean, hn::Mul(kept, load(gradients, at))), gradients, at);
      store(kept, scores, at);
    });
  }
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
