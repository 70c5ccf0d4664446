// The passes over neuron tensors: ReLU with the rotation, and the gate.

#if defined(WHELP_CPU_SIMD_NEURONS_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_NEURONS_INL_H
#undef WHELP_CPU_SIMD_NEURONS_INL_H
#else
#define WHELP_CPU_SIMD_NEURONS_INL_H
#endif

#include <numbers>

#include "backends/cpu/simd/lanes-inl.h"
#include "backends/cpu/simd/neurons.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

static_assert(kMostLanes % kLanes == 0);

/// NaN stays NaN.
HWY_INLINE Vector relu(Vector x) { return hn::IfThenZeroElse(hn::Lt(x, splat(0)), x); }

HWY_FLATTEN inline void cos_sin_at(const uint32_t* high, const uint32_t* low, uint32_t position, CosSin cos_sin,
                                   int64_t pairs) {
  const Bits steps = hn::Set(kU32, position);
  for (int64_t j = 0; j < pairs; j += kLanes) {
    // In 2⁻³² of a turn, and then as whole quarters and at most an eighth either way.
    const Bits phase = hn::Add(hn::Mul(hn::LoadU(kU32, high + j), steps), hn::MulHigh(hn::LoadU(kU32, low + j), steps));
    const Bits quarters = hn::And(hn::Add(phase, hn::Set(kU32, 1U << 29)), hn::Set(kU32, 3U << 30));
    const Vector r = hn::Mul(hn::ConvertTo(kF32, hn::BitCast(kI32, hn::Sub(phase, quarters))),
                             splat(0x1p-31F * std::numbers::pi_v<float>));
    // Taylor's series, which end below the last bit here.
    const Vector r2 = hn::Mul(r, r);
    const auto series = [&](float c0, float c1, float c2, float c3) HWY_ATTR {
      const Vector rest = hn::MulAdd(hn::MulAdd(hn::MulAdd(splat(c3), r2, splat(c2)), r2, splat(c1)), r2, splat(c0));
      return hn::MulAdd(rest, r2, splat(1));
    };
    const Vector near_sine = hn::Mul(r, series(-1.F / 6, 1.F / 120, -1.F / 5040, 1.F / 362880));
    const Vector near_cosine = series(-1.F / 2, 1.F / 24, -1.F / 720, 1.F / 40320);

    const auto is_odd = hn::RebindMask(kF32, hn::TestBit(quarters, hn::Set(kU32, 1U << 30)));
    const Vector half_turn = hn::And(hn::BitCast(kF32, quarters), hn::SignBit(kF32));
    const Vector sine = hn::Xor(hn::IfThenElse(is_odd, near_cosine, near_sine), half_turn);
    const Vector cosine = hn::Xor(hn::IfThenElse(is_odd, hn::Neg(near_sine), near_cosine), half_turn);
    hn::StoreInterleaved2(cosine, cosine, kF32, cos_sin.cosines + 2 * j);
    hn::StoreInterleaved2(hn::Neg(sine), sine, kF32, cos_sin.sines + 2 * j);
  }
}

template <typename T>
HWY_FLATTEN int64_t relu_rotate(const void* u, CosSin cos_sin, void* keys, int64_t count) {
  auto fired = hn::Zero(kI32);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector x = relu(load<T>(u, at));
    fired = hn::Sub(fired, hn::VecFromMask(kI32, hn::RebindMask(kI32, hn::Gt(x, splat(0)))));
    store<T>(hn::MulAdd(hn::Reverse2(kF32, x), load(cos_sin.sines, at), hn::Mul(x, load(cos_sin.cosines, at))), keys,
             at);
  });
  return hn::ReduceSum(kI32, fired);
}

template <typename T>
HWY_FLATTEN void relu_rotate_grad(const void* dkeys, const void* u, CosSin cos_sin, bool accumulate, void* du,
                                  int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector d = load<T>(dkeys, at);
    const Vector back =
        hn::NegMulAdd(hn::Reverse2(kF32, d), load(cos_sin.sines, at), hn::Mul(d, load(cos_sin.cosines, at)));
    const Vector gradient = hn::IfThenElseZero(hn::Gt(load<T>(u, at), splat(0)), back);
    store<T>(accumulate ? hn::Add(gradient, load<T>(du, at)) : gradient, du, at);
  });
}

/// With the mask of core/paired_mask.h, from an even column on.
template <typename T>
HWY_FLATTEN void relu_gate(const void* v, const void* u, DropoutRow mask, float scale, void* y, int64_t count) {
  Bits column = hn::Iota(kU32, 0);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    Vector value = hn::Mul(relu(load<T>(u, at)), relu(load<T>(v, at)));
    if (mask.threshold != 0) {
      const Bits hash =
          scrambled(hn::Add(hn::ShiftRight<1>(column), hn::Set(kU32, mask.offset)), hn::Set(kU32, mask.salt));
      const Bits own = hn::IfThenElse(hn::TestBit(column, hn::Set(kU32, 1)), hn::ShiftLeft<16>(hash), hash);
      const auto dropped = hn::RebindMask(kF32, hn::Lt(own, hn::Set(kU32, mask.threshold)));
      value = hn::Mul(value, hn::IfThenZeroElse(dropped, splat(scale)));
      column = hn::Add(column, hn::Set(kU32, kLanes));
    }
    store<T>(value, y, at);
  });
}

template <typename T>
HWY_FLATTEN void relu_gate_grad(const void* dy, const void* u, const void* y, float scale, void* du, void* dv,
                                int64_t count) {
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector gradient = load<T>(dy, at);
    const Vector excitation = load<T>(u, at);
    const Vector gated = load<T>(y, at);
    const auto passed = hn::Gt(gated, splat(0));
    store<T>(hn::IfThenElseZero(passed, hn::Mul(gradient, hn::Div(gated, excitation))), du, at);
    store<T>(hn::IfThenElseZero(passed, hn::Mul(hn::Mul(gradient, excitation), splat(scale))), dv, at);
  });
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
