#pragma once

#include "backends/cpu/simd/neurons.h"
#include "backends/cpu/simd/panels.h"
#include "core/arithmetic.h"

// The SIMD code of integer GEMMs, all exact. It works on words of four codes, which VNNI multiplies and adds in
// one instruction. Older chips add pairs of byte products in 16 bits, which is used only where it cannot saturate.

namespace whelp::cpu {

/// So many words of bytes times −1, 0 or 1 can be summed in 16 bits.
constexpr int64_t kPanelWords = 64;

/// Up to kPanelWords words of n rows of b, as panels. Both arrays have room for a multiple of kWidestPanel rows.
struct CodePanels {
  int32_t* panels;
  /// The instructions take a + 128, as unsigned. This is what each column's sums then lack.
  int32_t* corrections;
  int64_t n, words;
  bool is_ternary;
};

struct IntegerGemm {
  const int8_t* a;
  int64_t a_stride;
  CodePanels b;
  /// Its rows have room for a multiple of kWidestPanel.
  int32_t* sums;
  int64_t sums_stride;
  int64_t m;
  bool accumulate;
  Lookaheads next;
};

/// Some words of each row of a packed matrix.
struct PackedMatrix {
  const uint8_t* rows;
  int64_t stride;
  int64_t words;
};

/// A plane has an entry for each byte of a packed row: plane f for the code in field f of that byte.
constexpr int64_t plane_length(int64_t words) { return 4 * round_up(words, kMostLanes); }

/// How many rows PackedRoutines::mix interleaves at a time.
constexpr int64_t kMixedRows = 64;

/// For one width of field, and at most IntegerMatmul::kExactTerms terms.
struct PackedRoutines {
  /// dots[index] += that row · x. Its planes end in zeros, and `total` is their sum.
  void (*dot)(ChosenRows rows, PackedMatrix matrix, const int8_t* planes, int32_t total, float* dots);
  /// planes = Σ factor · row, for whole factors from 0 to 255. `work` has room for kMixedRows planes of bytes.
  void (*mix)(ChosenRows rows, PackedMatrix matrix, uint8_t* work, int32_t* planes);
};

struct IntegerRoutines {
  /// Fills the arrays of `target`, and returns it with is_ternary set.
  CodePanels (*pack)(const int8_t* b, int64_t stride, int a_offset, CodePanels target);
  void (*multiply)(IntegerGemm gemm);
  PackedRoutines bits8, bits2, bits1;

  [[nodiscard]] const PackedRoutines& packed(int bits) const { return bits == 8 ? bits8 : bits == 2 ? bits2 : bits1; }
};

const IntegerRoutines& choose_integer_routines(Vectors vectors);

}  // namespace whelp::cpu
