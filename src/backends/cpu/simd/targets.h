#pragma once

#include "backends/cpu/simd/chip.h"

// Highway compiles a table of routines once for each target. These few cover the chips in use and keep the build short.
#ifndef WHELP_MORE_TARGETS
#define WHELP_MORE_TARGETS 0
#endif
#define HWY_DISABLED_TARGETS \
  (~(WHELP_MORE_TARGETS | HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON | HWY_NEON_WITHOUT_AES | HWY_EMU128 | HWY_SCALAR))

/// Calls one target's copy of an exported function.
#define WHELP_DISPATCH(vectors, function)                         \
  whelp::cpu::call_for<decltype(&HWY_STATIC_DISPATCH(function))>( \
      vectors, &HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), HWY_DYNAMIC_POINTER(function))

namespace whelp::cpu {

template <typename Function>
auto call_for(Vectors vectors, Function portable, Function avx2, Function widest) {
  if (vectors == Vectors::portable) return portable();
  return vectors == Vectors::avx2 && avx2 != nullptr ? avx2() : widest();
}

}  // namespace whelp::cpu
