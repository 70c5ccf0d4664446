#pragma once

#include <cstddef>

#include "backends/cpu/simd/simd.h"

// The SIMD code of LocalGemm. A panel is as many columns of b as two vectors hold, one row after another.

namespace whelp::cpu {

/// Every target's panels divide this many columns.
constexpr int64_t kWidestPanel = 32;
/// A panel has room for a multiple of this many rows.
constexpr int64_t kPanelDepthUnit = 4;

/// Rows of memory that are fetched into the cache, a line at a time, while the arithmetic goes on.
struct Lookahead {
  const std::byte* row = nullptr;
  int64_t stride = 0;
  int64_t row_bytes = 0;
  int64_t rows = 0;
};

/// The second is fetched once the first is done.
using Lookaheads = std::array<Lookahead, 2>;

/// c = a · b, or c += a · b
struct PanelGemm {
  Floats a;
  bool transpose_a;
  const float* panels;
  Floats c;
  int64_t m, n, k;
  bool accumulate;
  /// Row r of c is needed only before column r + reach.
  int64_t reach;
  Lookaheads next;
};

struct PanelRoutines {
  struct Packing {
    /// From b [k, n]
    void (*straight)(const void* b, int64_t stride, int64_t n, int64_t k, float* panels);
    /// From b [n, k]
    void (*transposed)(const void* b, int64_t stride, int64_t n, int64_t k, float* panels);
  };

  Packing f32;
  Packing bf16;
  void (*multiply)(PanelGemm gemm);

  [[nodiscard]] const Packing& packing(DType dtype) const { return dtype == DType::bf16 ? bf16 : f32; }
};

const PanelRoutines& choose_panel_routines(Vectors vectors);

}  // namespace whelp::cpu
