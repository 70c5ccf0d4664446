#pragma once

#include "backends/cpu/simd/simd.h"

// GEMMs in bf16, for chips that multiply two pairs of those and add both results as fast as they multiply two f32.
// A pair is two neighbouring terms of a GEMM's sum, and takes the place of one f32 in a matrix of Floats.

namespace whelp::cpu {

struct PairRoutines {
  /// Pairs rows 2 r and 2 r + 1 of x into row r of `pairs`. An odd last row is paired with zeros.
  using PairRows = void (*)(const void* x, int64_t stride, int64_t rows, int64_t columns, Floats pairs);

  PairRows pair_f32_rows;
  PairRows pair_bf16_rows;
  /// Pairs neighbours, which is to narrow them.
  void (*pair_columns)(const float* x, float* pairs, int64_t count);
  /// a and b hold pairs, and k counts those.
  void (*multiply)(SmallGemm gemm);
};

/// Null on other chips.
const PairRoutines* choose_pair_routines(Vectors vectors);

}  // namespace whelp::cpu
