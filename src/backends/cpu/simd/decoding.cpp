#include "backends/cpu/simd/decoding.h"

#include "backends/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "backends/cpu/simd/decoding.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/sampling-inl.h"
#include "backends/cpu/simd/streams-inl.h"

namespace whelp::cpu::HWY_NAMESPACE {
namespace {

const DecodingRoutines* routines() {
  static constexpr DecodingRoutines kRoutines{
      .f32 = {gemv<float>, scan_cache<float>},
      .bf16 = {gemv<hwy::bfloat16_t>, scan_cache<hwy::bfloat16_t>},
      .codes = {gemv<int8_t>, nullptr},
      .block_tops = block_tops,
      .total_weight = total_weight,
      .next_contender = next_contender,
  };
  return &kRoutines;
}

}  // namespace
}  // namespace whelp::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace whelp::cpu {

HWY_EXPORT(routines);

const DecodingRoutines& choose_decoding_routines(Vectors vectors) { return *WHELP_DISPATCH(vectors, routines); }

}  // namespace whelp::cpu
#endif
