#include "backends/cpu/simd/blocks.h"

#define WHELP_MORE_TARGETS HWY_AVX3_DL  // for VNNI
#include "backends/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "backends/cpu/simd/blocks.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/block_gemm-inl.h"
#include "backends/cpu/simd/block_gemv-inl.h"

namespace whelp::cpu::HWY_NAMESPACE {
namespace {

/// Up to this many rows, making panels would take longer than it saves.
constexpr int64_t kFewRows = 3;

void multiply_rounded(const RoundedGemm& gemm) {
  if (gemm.m <= kFewRows) {
    return visit_blocks(gemm.b.dtype, [&]<typename Block>(const Block&) { multiply_few_rows<Block>(gemm); });
  }
  const Unpacking type = unpacking_of(gemm.b.dtype);
  type.has_codes_above_127 ? multiply_many_rows<false>(gemm, type) : multiply_many_rows<!kHasVnni>(gemm, type);
}

const BlockRoutines* routines() {
  static constexpr BlockRoutines kRoutines{
      .to_f32 = dequantize<float>,
      .to_bf16 = dequantize<hwy::bfloat16_t>,
      .round = round_row,
      .multiply = multiply_rounded,
  };
  return &kRoutines;
}

}  // namespace
}  // namespace whelp::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace whelp::cpu {

HWY_EXPORT(routines);

const BlockRoutines& choose_block_routines(Vectors vectors) { return *WHELP_DISPATCH(vectors, routines); }

}  // namespace whelp::cpu
#endif
