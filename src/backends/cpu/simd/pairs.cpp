#include "backends/cpu/simd/pairs.h"

#define WHELP_MORE_TARGETS HWY_AVX3_ZEN4
#include "backends/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "backends/cpu/simd/pairs.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/pairs-inl.h"

namespace whelp::cpu::HWY_NAMESPACE {
namespace {

const PairRoutines* routines() {
#if HWY_NATIVE_DOT_BF16
  static constexpr PairRoutines kRoutines{
      .pair_f32_rows = pair_rows<float>,
      .pair_bf16_rows = pair_rows<hwy::bfloat16_t>,
      .pair_columns = pair_columns,
      .multiply = multiply<PairTerms>,
  };
  return &kRoutines;
#else
  return nullptr;
#endif
}

}  // namespace
}  // namespace whelp::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace whelp::cpu {

HWY_EXPORT(routines);

const PairRoutines* choose_pair_routines(Vectors vectors) { return WHELP_DISPATCH(vectors, routines); }

}  // namespace whelp::cpu
#endif
