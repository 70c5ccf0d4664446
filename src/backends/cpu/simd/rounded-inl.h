// Products of rounded rows with a matrix of blocks. Each group is summed in integers, and then scaled.

#if defined(WHELP_CPU_SIMD_ROUNDED_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_ROUNDED_INL_H
#undef WHELP_CPU_SIMD_ROUNDED_INL_H
#else
#define WHELP_CPU_SIMD_ROUNDED_INL_H
#endif

#include "backends/cpu/simd/integers-inl.h"
#include "backends/cpu/simd/unpack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

template <int kGroup>
HWY_INLINE void round_groups(const float* x, int64_t k, int zero, RoundedRows rounded) {
  for (int64_t g = 0; g < k / kGroup; ++g) {
    // Magnitudes are compared as integers, among which a NaN is the largest. The least one has a finite inverse.
    Words top = hn::BitCast(kI32, splat(1e-30F));
    for (int i = 0; i < kGroup; i += kLanes)
      top = hn::Max(top, hn::BitCast(kI32, hn::Abs(load(x, Whole{g * kGroup + i}))));
    const Vector scale = hn::Mul(hn::BitCast(kF32, hn::MaxOfLanes(kI32, top)), splat(1.F / 127));
    const Vector inverse = hn::Div(splat(1), scale);
    Words sums = hn::Zero(kI32);
    for (int i = 0; i < kGroup; i += kLanes) {
      const hn::Rebind<int8_t, decltype(kI32)> bytes;
      const Words codes = hn::NearestInt(hn::Mul(load(x, Whole{g * kGroup + i}), inverse));
      hn::StoreU(hn::DemoteTo(bytes, codes), bytes, rounded.codes() + g * kGroup + i);
      sums = hn::Add(sums, codes);
    }
    const int64_t sum = hn::ReduceSum(kI32, sums);
    rounded.scales()[g] = hn::GetLane(scale);
    rounded.sums()[g] = hn::GetLane(scale) * static_cast<float>(sum);
    rounded.corrections()[g] = static_cast<int32_t>(-zero * sum);
  }
  std::fill(rounded.codes() + k, rounded.codes() + round_up(k, 4 * kLanes), 0);
  for (int64_t g = k / kGroup; g % kLanes != 0; ++g) rounded.scales()[g] = rounded.sums()[g] = 0;
}

HWY_FLATTEN inline void round_row(const float* x, int64_t k, DType blocks, RoundedRows rounded) {
  const Unpacking type = unpacking_of(blocks);
  type.group == kLeastGroup ? round_groups<kLeastGroup>(x, k, type.zero, rounded)
                            : round_groups<kLargestGroup>(x, k, type.zero, rounded);
}

/// Adds to each word the products of its four weights' codes with four of a row's. Most chips have a faster way for
/// weights' codes of at most 7 bits.
template <bool kSevenBits>
HWY_INLINE Words add_dots(Words weights, Words row, Words sums) {
  const auto signed_row = hn::BitCast(kI8, row);
  if constexpr (!kSevenBits) {
    return hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kU8, weights), signed_row, sums);
  } else if constexpr (HWY_ARCH_X86) {
    const auto pairs = hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, weights), signed_row);
    return hn::Add(sums, hn::WidenMulPairwiseAdd(kI32, pairs, hn::Set(kI16, 1)));
  } else {
    return hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kI8, weights), signed_row, sums);
  }
}

/// The same stretch of four rows of b.
class FourStretches {
 public:
  static constexpr int kRows = 4;

  /// Takes the rows from `row` on, `step` apart. The last row of b stands in for those after it.
  HWY_INLINE void unpack(const RoundedGemm& p, const Unpacking& type, int64_t row, int64_t step, BlockView corner,
                         int64_t length) {
    for (int c = 0; c < kRows; ++c) {
      type.unpack(corner.data + std::min(row + c * step, p.n - 1) * corner.row_bytes, length, stretches_[c]);
    }
  }
  HWY_INLINE const Stretch& operator[](int c) const { return stretches_[c]; }

 private:
  std::array<Stretch, kRows> stretches_;
};

/// Adds the products of a's first row, from column `first` on, with each stretch to the lanes of a vector.
template <bool kSevenBits>
HWY_INLINE void dot_stretches(RoundedRows a, int64_t first, int64_t length, const Unpacking& type,
                              const FourStretches& b, Vector* totals) {
  constexpr int kColumns = FourStretches::kRows;
  const int group_bits = std::countr_zero<unsigned>(type.group);
  const int64_t words = length / 4;
  const int8_t* codes = a.codes() + first;
  const float* scales = a.scales() + (first >> group_bits);
  const float* group_sums = a.sums() + (first >> group_bits);
  const Vector minus_zero = splat(static_cast<float>(-type.zero));
  Vector sums[kColumns];
  HWY_UNROLL(4)
  for (int c = 0; c < kColumns; ++c) sums[c] = totals[c];

  Whole word{0};
  for (Whole group{0}; word.index < words; group.index += kLanes) {
    Vector factors[kColumns];
    HWY_UNROLL(4)
    for (int c = 0; c < kColumns; ++c) {
      const Vector own = load(b[c].scales.data(), group);
      const Vector offsets = type.has_offsets ? load(b[c].offsets.data(), group) : hn::Mul(own, minus_zero);
      factors[c] = hn::Mul(own, load(scales, group));
      sums[c] = hn::MulAdd(offsets, load(group_sums, group), sums[c]);
    }
    Words places = hn::Iota(kI32, 0);
    for (const int64_t end = std::min(words, word.index + kLanes * type.group / 4); word.index < end;
         word.index += kLanes) {
      const auto groups = hn::IndicesFromVec(kF32, hn::ShiftRightSame(places, group_bits - 2));
      const Words row = load_words(codes, word);
      HWY_UNROLL(4)
      for (int c = 0; c < kColumns; ++c) {
        const Words dots = add_dots<kSevenBits>(load_words(b[c].codes.data(), word), row, hn::Zero(kI32));
        sums[c] = hn::MulAdd(hn::ConvertTo(kF32, dots), hn::TableLookupLanes(factors[c], groups), sums[c]);
      }
      places = hn::Add(places, hn::Set(kI32, kLanes));
    }
  }
  HWY_UNROLL(4)
  for (int c = 0; c < kColumns; ++c) totals[c] = sums[c];
}

/// Up to this many rows, packing b into panels would take longer than it saves.
constexpr int64_t kFewRows = 4;

/// Reading b bounds it, so b is cut into four bands, as in multiply_bands.
template <bool kSevenBits>
HWY_NOINLINE HWY_FLATTEN void multiply_few_rows(const RoundedGemm& p, const Unpacking& type) {
  constexpr int kBands = FourStretches::kRows;
  const int64_t band = ceil_div(p.n, kBands);
  const int64_t stretch_bytes = bytes_of(p.b.dtype, kStretch);
  FourStretches stretches{};
  for (int64_t column = 0; column < band; ++column) {
    Vector totals[kFewRows][kBands];
    for (int64_t r = 0; r < p.m; ++r) totals[r][0] = totals[r][1] = totals[r][2] = totals[r][3] = splat(0);
    BlockView corner = p.b;
    for (int64_t first = 0; first < p.k; first += kStretch, corner.data += stretch_bytes) {
      const int64_t length = std::min(kStretch, p.k - first);
      stretches.unpack(p, type, column, band, corner, length);
      for (int64_t r = 0; r < p.m; ++r)
        dot_stretches<kSevenBits>(p.a.from(r), first, length, type, stretches, totals[r]);
    }
    for (int64_t r = 0; r < p.m; ++r) {
      for (int c = 0; c < kBands; ++c) p.sums[r][column + c * band] = hn::ReduceSum(kF32, totals[r][c]);
    }
  }
}

/// A stretch of kPanel rows of b, transposed: a lane for each row, with four codes in a word.
struct alignas(64) StretchPanel {
  HWY_INLINE void put(const FourStretches& rows, int64_t column, int64_t length, const Unpacking& type) {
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
                                                        : multiply_rounded_strip<kSevenBits, kLargestGroup>;
  FourStretches stretches;
  StretchPanel panel;
  for (int64_t column = 0; column < p.n; column += kPanel) {
    for (int64_t first = 0; first < p.k; first += kStretch) {
      const int64_t length = std::min(kStretch, p.k - first);
      for (int64_t c = 0; c < kPanel; c += FourStretches::kRows) {
        stretches.unpack(p, type, column + c, 1, p.b.from(0, first), length);
        panel.put(stretches, c, length, type);
      }
      for (int64_t row = 0; row < p.m; row += kStripRows) {
        multiply_strip(p, row, panel, {column, first, length}, type.has_offsets);
      }
    }
  }
}

inline void multiply_rounded(const RoundedGemm& gemm) {
  const Unpacking type = unpacking_of(gemm.b.dtype);
  const auto multiply = [&]<bool kSevenBits>() HWY_ATTR {
    gemm.m <= kFewRows ? multiply_few_rows<kSevenBits>(gemm, type) : multiply_many_rows<kSevenBits>(gemm, type);
  };
  constexpr bool kHasVnni = HWY_TARGET == HWY_AVX3_DL;
  type.has_codes_above_127 ? multiply.template operator()<false>() : multiply.template operator()<!kHasVnni>();
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
