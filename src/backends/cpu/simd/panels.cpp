#include "backends/cpu/simd/panels.h"

#include "backends/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "backends/cpu/simd/panels.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/panels-inl.h"

namespace whelp::cpu::HWY_NAMESPACE {
namespace {

const PanelRoutines* routines() {
  static constexpr PanelRoutines kRoutines{
      .f32 = {pack_straight<float>, pack_transposed<float>},
      .bf16 = {pack_straight<hwy::bfloat16_t>, pack_transposed<hwy::bfloat16_t>},
      .multiply = multiply_panels,
  };
  return &kRoutines;
}

}  // namespace
}  // namespace whelp::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace whelp::cpu {

HWY_EXPORT(routines);

const PanelRoutines& choose_panel_routines(Vectors vectors) { return *WHELP_DISPATCH(vectors, routines); }

}  // namespace whelp::cpu
#endif
