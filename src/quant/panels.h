#pragma once

#include <array>
#include <cstdint>
#include <span>

// The GEMM of calibration, which runs on the host. Its matrices are cut into panels of a few columns.

namespace whelp {

constexpr int64_t kPanelColumns = 64;
struct alignas(64) PanelRow : std::array<float, kPanelColumns> {};

/// A matrix whose element (i, j) is at first[i · row_stride + j · column_stride].
struct StridedMatrix {
  const float* first;
  int64_t row_stride, column_stride;
};

/// c −= a · b, on the calling thread. Arithmetic bounds it, as long as b fits the L1 cache: give it some 64 rows.
void subtract_product(std::span<PanelRow> c, const StridedMatrix& a, std::span<const PanelRow> b);

}  // namespace whelp
