#include "backends/cpu/simd/neurons.h"

#include "backends/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "backends/cpu/simd/neurons.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/chosen_rows-inl.h"
#include "backends/cpu/simd/codes-inl.h"
#include "backends/cpu/simd/neurons-inl.h"

namespace whelp::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
constexpr NeuronRowRoutines kRowRoutines{
    .relu_rotate = relu_rotate<T>,
    .relu_rotate_grad = relu_rotate_grad<T>,
    .relu_gate = relu_gate<T>,
    .relu_gate_grad = relu_gate_grad<T>,
    .choose_nonzero = choose<T, false>,
    .choose_positive = choose<T, true>,
    .dot_chosen = dot_chosen<T>,
    .mix_chosen = mix_chosen<T>,
    .largest_magnitude = largest_magnitude<T>,
    .quantize = quantize<T>,
    .dequantize = dequantize<T>,
    .scale_sums = scale_sums<T>,
};

const NeuronRoutines* routines() {
  static constexpr NeuronRoutines kRoutines{
      .f32 = kRowRoutines<float>,
      .bf16 = kRowRoutines<hwy::bfloat16_t>,
      .cos_sin_at = cos_sin_at,
      .recall_and_learn = recall_and_learn,
      .recall_packed = recall_packed,
      .absolute_values = absolute_values,
      .pack_blocks = pack_blocks,
      .unpack_blocks = unpack_blocks,
  };
  return &kRoutines;
}

}  // namespace
}  // namespace whelp::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace whelp::cpu {

HWY_EXPORT(routines);

const NeuronRoutines& choose_neuron_routines(Vectors vectors) { return *WHELP_DISPATCH(vectors, routines); }

}  // namespace whelp::cpu
#endif
