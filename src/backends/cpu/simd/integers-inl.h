// GEMMs of codes: whole matrices in panels, and chosen rows of a packed one.

#if defined(WHELP_CPU_SIMD_INTEGERS_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_INTEGERS_INL_H
#undef WHELP_CPU_SIMD_INTEGERS_INL_H
#else
#define WHELP_CPU_SIMD_INTEGERS_INL_H
#endif

#include <cstring>

#include "backends/cpu/simd/integers.h"
#include "backends/cpu/simd/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

constexpr hn::Repartition<uint8_t, decltype(kI32)> kU8;
constexpr hn::Repartition<int8_t, decltype(kI32)> kI8;
constexpr hn::Repartition<int16_t, decltype(kI32)> kI16;

using Words = hn::Vec<decltype(kI32)>;

HWY_INLINE Words load_words(const void* row, Whole at) {
  return hn::BitCast(kI32, hn::LoadU(kU8, static_cast<const uint8_t*>(row) + 4 * at.index));
}
HWY_INLINE Words load_words(const void* row, Tail at) {
  return hn::LoadN(kI32, static_cast<const int32_t*>(row) + at.index, at.count);
}

HWY_INLINE Words splat_word(const void* bytes) {
  int32_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return hn::Set(kI32, word);
}

HWY_INLINE Words plus_128(Words codes) { return hn::Xor(codes, hn::BitCast(kI32, hn::Set(kU8, 0x80))); }

/// For each word, a sum of products of unsigned bytes with signed ones.
struct I32Dots {
  HWY_INLINE I32Dots() : sums(hn::Zero(kI32)) {}

  HWY_INLINE void add(Words unsigned_bytes, Words signed_bytes) {
    sums = hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kU8, unsigned_bytes), hn::BitCast(kI8, signed_bytes), sums);
  }
  [[nodiscard]] HWY_INLINE Words total() const { return sums; }

  Words sums;
};

/// The same, while the sum over each half of a word fits 16 bits.
struct I16Dots {
  HWY_INLINE I16Dots() : sums(hn::Zero(kI16)) {}

  HWY_INLINE void add(Words unsigned_bytes, Words signed_bytes) {
    sums = hn::Add(sums,
                   hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, unsigned_bytes), hn::BitCast(kI8, signed_bytes)));
  }
  [[nodiscard]] HWY_INLINE Words total() const { return hn::WidenMulPairwiseAdd(kI32, sums, hn::Set(kI16, 1)); }

  hn::Vec<decltype(kI16)> sums;
};

/// The faster of the two, for products that are known to be small.
using SmallDots = hwy::If<HWY_TARGET == HWY_AVX3_DL, I32Dots, I16Dots>;

HWY_FLATTEN inline CodePanels pack_codes(const int8_t* b, int64_t stride, int a_offset, CodePanels target) {
  pack_transposed<float>(b, stride / 4, target.n, target.words, reinterpret_cast<float*>(target.panels));
  const auto ones = hn::Set(kU8, 1);
  auto largest = hn::Zero(kU8);  // of the codes plus 1, so that those below −1 are large too
  for (int64_t column = 0; column < round_up(target.n, kPanel); column += kLanes) {
    const int32_t* panel = panel_at(target.panels, column - column % kPanel, target.words) + column % kPanel;
    I16Dots sums;
    for (int64_t l = 0; l < target.words; ++l) {
      const Words codes = load_words(panel, Whole{l * kPanel});
      sums.add(hn::BitCast(kI32, ones), codes);
      largest = hn::Max(largest, hn::Add(hn::BitCast(kU8, codes), ones));
    }
    hn::StoreU(hn::Mul(sums.total(), hn::Set(kI32, a_offset - 128)), kI32, target.corrections + column);
  }
  target.is_ternary = hn::AllTrue(kU8, hn::Lt(largest, hn::Set(kU8, 3)));
  return target;
}

template <typename Dots, int kRows>
HWY_NOINLINE HWY_FLATTEN void multiply_code_strip(const IntegerGemm& p, int64_t first, Prefetcher& prefetcher) {
  const int8_t* a = p.a + first * p.a_stride;
  for (int64_t column = 0; column < p.b.n; column += kPanel) {
    const int32_t* panel = panel_at(p.b.panels, column, p.b.words);
    Dots dots[kRows][2];
    for (int64_t l = 0; l < p.b.words; ++l) {
      if (l % 4 == 0) prefetcher.step();
      const Words left = load_words(panel, Whole{l * kPanel});
      const Words right = load_words(panel, Whole{l * kPanel + kLanes});
      HWY_UNROLL(8)
      for (int r = 0; r < kRows; ++r) {
        const Words factors = plus_128(splat_word(a + r * p.a_stride + 4 * l));
        dots[r][0].add(factors, left);
        dots[r][1].add(factors, right);
      }
    }
    HWY_UNROLL(16)
    for (int i = 0; i < 2 * kRows; ++i) {
      const Whole at{column + i % 2 * kLanes};
      int32_t* sums = p.sums + (first + i / 2) * p.sums_stride;
      const Words sum = hn::Add(dots[i / 2][i % 2].total(), load_words(p.b.corrections, at));
      hn::StoreU(p.accumulate ? hn::Add(sum, load_words(sums, at)) : sum, kI32, sums + at.index);
    }
  }
}

template <typename Dots>
void multiply_code_strips(const IntegerGemm& gemm) {
  Prefetcher prefetcher(gemm.next);
  int64_t row = 0;
  for (; row + 4 <= gemm.m; row += 4) multiply_code_strip<Dots, 4>(gemm, row, prefetcher);
  for (; row < gemm.m; ++row) multiply_code_strip<Dots, 1>(gemm, row, prefetcher);
}

inline void multiply_codes(IntegerGemm gemm) {
  gemm.b.is_ternary ? multiply_code_strips<SmallDots>(gemm) : multiply_code_strips<I32Dots>(gemm);
}

/// One field of each byte, for fewer than 8 bits.
template <int kBits>
HWY_INLINE Words field_of(Words packed, int field) {
  return hn::And(hn::ShiftRightSame(packed, field * kBits), hn::BitCast(kI32, hn::Set(kU8, (1 << kBits) - 1)));
}

/// A code is its field, doubled if that is one bit, less a constant. `surplus` is the share of that constant in the
/// sums.
template <int kBits>
HWY_INLINE Words from_fields(Words sums, Words surplus) {
  return hn::Sub(kBits == 1 ? hn::Add(sums, sums) : sums, surplus);
}

template <int kBits>
HWY_FLATTEN void dot_packed(ChosenRows rows, PackedMatrix matrix, const int8_t* planes, int32_t total, float* dots) {
  constexpr int64_t kRowsAhead = 16;
  const int64_t length = plane_length(matrix.words);
  const Words surplus = hn::IfThenElseZero(hn::FirstN(kI32, 1), hn::Set(kI32, kBits == 8 ? 128 * total : total));
  for (int64_t j = 0; j < rows.count; ++j) {
    const uint8_t* row = matrix.rows + rows.indices[j] * matrix.stride;
    const uint8_t* later = matrix.rows + rows.indices[std::min(j + kRowsAhead, rows.count - 1)] * matrix.stride;
    I32Dots dot;
    for_each_vector(matrix.words, [&](auto at) HWY_ATTR {
      hwy::Prefetch(later + 4 * at.index);
      const Words packed = load_words(row, at);
      if constexpr (kBits == 8) {
        dot.add(plus_128(packed), load_words(planes, Whole{at.index}));
      } else {
        SmallDots part;
        HWY_UNROLL(8)
        for (int field = 0; field < 8 / kBits; ++field) {
          part.add(field_of<kBits>(packed, field), load_words(planes + field * length, Whole{at.index}));
        }
        dot.sums = hn::Add(dot.sums, part.total());
      }
    });
    dots[rows.indices[j]] += static_cast<float>(hn::ReduceSum(kI32, from_fields<kBits>(dot.total(), surplus)));
  }
}

/// Makes a word of each byte of four rows.
HWY_INLINE void interleave(const std::array<const uint8_t*, 4>& rows, int64_t bytes, uint8_t* words) {
  const hn::Full128<uint8_t> tag;
  int64_t i = 0;
  for (; i + 16 <= bytes; i += 16) {
    hn::StoreInterleaved4(hn::LoadU(tag, rows[0] + i), hn::LoadU(tag, rows[1] + i), hn::LoadU(tag, rows[2] + i),
                          hn::LoadU(tag, rows[3] + i), tag, words + 4 * i);
  }
  for (; i < bytes; ++i) {
    for (int r = 0; r < 4; ++r) words[4 * i + r] = rows[r][i];
  }
}

template <int kBits>
HWY_FLATTEN void mix_packed(ChosenRows rows, PackedMatrix matrix, uint8_t* work, int32_t* planes) {
  constexpr int kFields = 8 / kBits;
  static_assert(kMixedRows / 2 * 255 * 3 <= INT16_MAX);
  const int64_t bytes = 4 * matrix.words;
  const int64_t length = plane_length(matrix.words);
  const auto row_at = [&](int64_t j) {
    return matrix.rows + rows.indices[std::min(j, rows.count - 1)] * matrix.stride;
  };
  std::fill_n(planes, kFields * length, 0);

  for (int64_t first = 0; first < rows.count; first += kMixedRows) {
    const int64_t count = std::min(kMixedRows, rows.count - first);
    std::array<uint8_t, kMixedRows> factors{};
    int32_t total = 0;
    for (int64_t j = 0; j < count; ++j) {
      total += factors[j] = static_cast<uint8_t>(rows.factors[first + j]);
      for (int64_t i = 0; i < bytes; i += 64) hwy::Prefetch(row_at(first + kMixedRows + j) + i);
    }
    for (int64_t j = first; j < first + count; j += 4) {
      interleave({row_at(j), row_at(j + 1), row_at(j + 2), row_at(j + 3)}, bytes, work + (j - first) * length);
    }
    for (int64_t column = 0; column < bytes; column += kLanes) {
      hwy::If<kBits == 8, I32Dots, SmallDots> dots[kFields];
      for (int64_t j = 0; j < count; j += 4) {
        const Words packed = load_words(work + j * length, Whole{column});
        HWY_UNROLL(8)
        for (int field = 0; field < kFields; ++field) {
          dots[field].add(splat_word(&factors[j]), kBits == 8 ? packed : field_of<kBits>(packed, field));
        }
      }
      HWY_UNROLL(8)
      for (int field = 0; field < kFields; ++field) {
        int32_t* sums = planes + field * length + column;
        const Words sum = from_fields<kBits>(dots[field].total(), hn::Set(kI32, kBits == 8 ? 0 : total));
        hn::StoreU(hn::Add(sum, hn::LoadU(kI32, sums)), kI32, sums);
      }
    }
  }
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
