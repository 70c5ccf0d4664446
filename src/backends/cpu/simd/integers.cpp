#include "backends/cpu/simd/integers.h"

#define WHELP_MORE_TARGETS HWY_AVX3_DL  // for VNNI
#include "backends/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "backends/cpu/simd/integers.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/integers-inl.h"

namespace whelp::cpu::HWY_NAMESPACE {
namespace {

const IntegerRoutines* routines() {
  static constexpr IntegerRoutines kRoutines{
      .pack = pack_codes,
      .multiply = multiply_codes,
      .bits8 = {dot_packed<8>, mix_packed<8>},
      .bits2 = {dot_packed<2>, mix_packed<2>},
      .bits1 = {dot_packed<1>, mix_packed<1>},
  };
  return &kRoutines;
}

}  // namespace
}  // namespace whelp::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace whelp::cpu {

HWY_EXPORT(routines);

const IntegerRoutines& choose_integer_routines(Vectors vectors) { return *WHELP_DISPATCH(vectors, routines); }

}  // namespace whelp::cpu
#endif
