// Products of many rounded rows with a matrix of blocks, which is unpacked into one panel after another.

#if defined(WHELP_CPU_SIMD_BLOCK_GEMM_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_BLOCK_GEMM_INL_H
#undef WHELP_CPU_SIMD_BLOCK_GEMM_INL_H
#else
#define WHELP_CPU_SIMD_BLOCK_GEMM_INL_H
#endif

#include "backends/cpu/simd/rounded-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

/// A stretch of kPanel rows of b, transposed: a lane for each row, with four codes in a word.
struct alignas(64) StretchPanel {
  HWY_INLINE void put(const std::array<Stretch, 4>& rows, int64_t column, int64_t length, const Unpacking& type) {
    const auto transpose = [&](const void* source, int64_t count, float* target) HWY_ATTR {
      for (int64_t l = 0; l < count; l += 4) {
        transpose_square(static_cast<const float*>(source) + l, sizeof(Stretch) / 4, 4, 4,
                         target + l * kPanel + column);
      }
    };
    transpose(rows[0].codes.data(), length / 4, words.data());
    transpose(rows[0].scales.data(), length / type.group, scales.data());
    if (type.has_offsets) transpose(rows[0].offsets.data(), length / type.group, offsets.data());
  }

  std::array<float, kStretch / 4 * kPanel> words;
  std::array<float, kStretch / kLeastGroup * kPanel> scales, offsets;
};

/// The integer sums of so many rows stay in registers, and with 32 of those the scaled sums too.
constexpr int kStripRows = HWY_REGISTERS >= 32 ? 6 : 4;

/// Where a panel lies in b.
struct PanelPlace {
  int64_t column, first, length;
};

/// Multiplies kStripRows rows of a by a panel. The last row of a stands in for those after it.
template <bool kSevenBits, int kGroup>
HWY_NOINLINE HWY_FLATTEN void multiply_rounded_strip(const RoundedGemm& p, int64_t row, const StretchPanel& panel,
                                                     PanelPlace place, bool has_offsets) {
  const auto row_at = [&](int r) { return std::min(row + r, p.m - 1); };
  const int64_t groups = place.length / kGroup;
  const int64_t first_group = place.first / kGroup;
  Vector sums[kStripRows][2];
  HWY_UNROLL(12)
  for (int i = 0; i < 2 * kStripRows; ++i) {
    sums[i / 2][i % 2] =
        place.first == 0 ? splat(0) : load(p.sums[row_at(i / 2)], Whole{place.column + i % 2 * kLanes});
  }
  for (int64_t g = 0; has_offsets && g < groups; ++g) {
    HWY_UNROLL(12)
    for (int i = 0; i < 2 * kStripRows; ++i) {
      sums[i / 2][i % 2] =
          hn::MulAdd(splat(p.a.from(row_at(i / 2)).sums()[first_group + g]),
                     load(panel.offsets.data(), Whole{g * kPanel + i % 2 * kLanes}), sums[i / 2][i % 2]);
    }
  }
  for (int64_t g = 0; g < groups; ++g) {
    Words dots[kStripRows][2];
    HWY_UNROLL(6)
    for (int r = 0; r < kStripRows; ++r) {
      dots[r][0] = dots[r][1] = hn::Set(kI32, p.a.from(row_at(r)).corrections()[first_group + g]);
    }
    HWY_UNROLL(1)
    for (int64_t word = g * (kGroup / 4); word < (g + 1) * (kGroup / 4); ++word) {
      const Words left = load_words(panel.words.data(), Whole{word * kPanel});
      const Words right = load_words(panel.words.data(), Whole{word * kPanel + kLanes});
      HWY_UNROLL(6)
      for (int r = 0; r < kStripRows; ++r) {
        const Words codes = splat_word(p.a.from(row_at(r)).codes() + place.first + 4 * word);
        dots[r][0] = add_dots<kSevenBits>(left, codes, dots[r][0]);
        dots[r][1] = add_dots<kSevenBits>(right, codes, dots[r][1]);
      }
    }
    HWY_UNROLL(12)
    for (int i = 0; i < 2 * kStripRows; ++i) {
      const Vector factors = hn::Mul(splat(p.a.from(row_at(i / 2)).scales()[first_group + g]),
                                     load(panel.scales.data(), Whole{g * kPanel + i % 2 * kLanes}));
      sums[i / 2][i % 2] = hn::MulAdd(hn::ConvertTo(kF32, dots[i / 2][i % 2]), factors, sums[i / 2][i % 2]);
    }
  }
  HWY_UNROLL(12)
  for (int i = 0; i < 2 * kStripRows; ++i) {
    store(sums[i / 2][i % 2], p.sums[row_at(i / 2)], Whole{place.column + i % 2 * kLanes});
  }
}

/// Arithmetic bounds it. A panel stays in the L1 cache while all the rows of a go by.
template <bool kSevenBits>
HWY_NOINLINE HWY_FLATTEN void multiply_many_rows(const RoundedGemm& p, const Unpacking& type) {
  const auto multiply_strip = type.group == kLeastGroup ? multiply_rounded_strip<kSevenBits, kLeastGroup>
                                                        : multiply_rounded_strip<kSevenBits, kSmallBlock>;
  std::array<Stretch, 4> stretches;
  StretchPanel panel;
  for (int64_t column = 0; column < p.n; column += kPanel) {
    for (int64_t first = 0; first < p.k; first += kStretch) {
      const int64_t length = std::min(kStretch, p.k - first);
      for (int64_t c = 0; c < kPanel; ++c) {
        type.unpack(p.b.from(std::min(column + c, p.n - 1), first).data, length, stretches[c % 4]);
        if (c % 4 == 3) panel.put(stretches, c - 3, length, type);
      }
      for (int64_t row = 0; row < p.m; row += kStripRows) {
        multiply_strip(p, row, panel, {column, first, length}, type.has_offsets);
      }
    }
  }
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
