#include "backends/cpu/simd/simd.h"

#include "backends/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "backends/cpu/simd/simd.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/clip-inl.h"
#include "backends/cpu/simd/elementwise-inl.h"
#include "backends/cpu/simd/gemm-inl.h"
#include "backends/cpu/simd/norm-inl.h"
#include "backends/cpu/simd/optimizer-inl.h"
#include "backends/cpu/simd/primitives-inl.h"
#include "backends/cpu/simd/softmax-inl.h"

namespace whelp::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
constexpr RowRoutines kRowRoutines{
    .widen = widen<T>,
    .narrow = narrow<T>,
    .add = add<T>,
    .multiply_elements = multiply_elements<T>,
    .blend = blend<T>,
    .add_to = add_to<T>,
    .dropout = dropout<T>,
    .gelu = gelu<T>,
    .gelu_grad = gelu_grad<T>,
    .silu_gate = silu_gate<T>,
    .swiglu = swiglu<T>,
    .swiglu_grad = swiglu_grad<T>,
    .rotate_halves = rotate_halves<T>,
    .normalize = normalize<T>,
    .normalize_grad = normalize_grad<T>,
    .reduce = reduce<T>,
    .soft_cap = soft_cap<T>,
    .exponentiate = exponentiate<T>,
    .mix_rows = mix_rows<T>,
    .dot_rows = dot_rows<T>,
    .muon_direction = muon_direction<T>,
    .descend = descend<T>,
};

const Routines* routines() {
  static const Routines kRoutines{
      .target = hwy::TargetName(HWY_TARGET),
      .f32 = kRowRoutines<float>,
      .bf16 = kRowRoutines<hwy::bfloat16_t>,
      .evaluate = evaluate,
      .multiply = multiply<FloatTerms>,
      .softmax = softmax,
      .softmax_grad = softmax_grad,
      .widen_f16 = widen_f16,
      .narrow_f16 = narrow_f16,
      .measure = measure,
      .squares_f64 = squares_f64,
      .scale_f64 = scale_f64,
      .adamw = adamw,
      .sgd = sgd,
      .adagrad = adagrad,
      .lamb_moments = lamb_moments,
      .lamb_weights = lamb_weights,
      .muon_momentum = muon_momentum,
  };
  return &kRoutines;
}

}  // namespace
}  // namespace whelp::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace whelp::cpu {

HWY_EXPORT(routines);

const Routines& choose_routines(Vectors vectors) { return *WHELP_DISPATCH(vectors, routines); }

}  // namespace whelp::cpu
#endif
