#include "quant/panels.h"

#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128 | HWY_SCALAR))
#define HWY_TARGET_INCLUDE "quant/panels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace whelp::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// The sums of `kRows` rows, `kVectors` wide, stay in registers.
template <int kRows, int kVectors>
void subtract_from_rows(PanelRow* c, const StridedMatrix& a, std::span<const PanelRow> b) {
  constexpr hn::ScalableTag<float> kTag;
  constexpr size_t kLanes = hn::MaxLanes(kTag);
  for (size_t first = 0; first < kPanelColumns; first += kVectors * kLanes) {
    hn::Vec<decltype(kTag)> sums[kRows * kVectors];  // NOLINT(modernize-avoid-c-arrays)
    const auto place = [&](int i) { return &c[i / kVectors][first + i % kVectors * kLanes]; };
    HWY_UNROLL(16)
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] = hn::Load(kTag, place(i));
    const float* column = a.first;
    for (const PanelRow& row : b) {
      HWY_UNROLL(16)
      for (int i = 0; i < kRows * kVectors; ++i) {
        const auto factor = hn::Set(kTag, column[i / kVectors * a.row_stride]);
        sums[i] = hn::NegMulAdd(factor, hn::Load(kTag, &row[first + i % kVectors * kLanes]), sums[i]);
      }
      column += a.column_stride;
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kRows * kVectors; ++i) hn::Store(sums[i], kTag, place(i));
  }
}

void subtract_panel_product(std::span<PanelRow> c, const StridedMatrix& a, std::span<const PanelRow> b) {
  constexpr int kRows = 4;
  constexpr int kVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;  // those have 32 registers
  const auto from_row = [&](int64_t i) {
    return StridedMatrix{a.first + i * a.row_stride, a.row_stride, a.column_stride};
  };
  int64_t row = 0;
  for (; row + kRows <= std::ssize(c); row += kRows) subtract_from_rows<kRows, kVectors>(&c[row], from_row(row), b);
  for (; row < std::ssize(c); ++row) subtract_from_rows<1, 4>(&c[row], from_row(row), b);
}

}  // namespace
}  // namespace whelp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace whelp {

HWY_EXPORT(subtract_panel_product);

void subtract_product(std::span<PanelRow> c, const StridedMatrix& a, std::span<const PanelRow> b) {
  HWY_DYNAMIC_DISPATCH(subtract_panel_product)(c, a, b);
}

}  // namespace whelp
#endif
