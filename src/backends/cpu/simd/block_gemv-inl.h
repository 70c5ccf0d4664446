// Products of a few rounded rows with a matrix of blocks, which go from memory straight into registers.

#if defined(WHELP_CPU_SIMD_BLOCK_GEMV_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_BLOCK_GEMV_INL_H
#undef WHELP_CPU_SIMD_BLOCK_GEMV_INL_H
#else
#define WHELP_CPU_SIMD_BLOCK_GEMV_INL_H
#endif

#include "backends/cpu/simd/rounded-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

/// Reading the matrix bounds it, so that is cut into bands, as in multiply_bands.
constexpr int kBands = 4;
constexpr int kVectorBytes = 4 * kLanes;

template <typename Block>
using BandRows = std::array<const Block*, kBands>;

template <typename Block>
HWY_INLINE Words add_block_dots(hn::Vec<decltype(kU8)> codes, Words row, Words sums) {
  return add_dots < !kHasVnni && !kHasCodesAbove127 < Block >> (hn::BitCast(kI32, codes), row, sums);
}

/// For each word of a vector of small blocks' codes, the value of its block.
template <typename T>
HWY_INLINE auto by_word(T of_block, [[maybe_unused]] T of_next) {
  const hn::Rebind<T, decltype(kF32)> tag;
  if constexpr (kVectorBytes > kSmallBlock) {
    const hn::Half<decltype(tag)> half;
    return hn::Combine(tag, hn::Set(half, of_next), hn::Set(half, of_block));
  } else {
    return hn::Set(tag, of_block);
  }
}

HWY_INLINE Vector widened_by_word(F16 of_block, F16 of_next) {
  const auto bits = by_word(std::bit_cast<uint16_t>(of_block), std::bit_cast<uint16_t>(of_next));
  return widened(hn::BitCast(hn::Rebind<hwy::float16_t, decltype(kF32)>(), bits));
}

/// Adds the products of a's first row with each of the rows to the lanes of a vector.
template <typename Block>
  requires kIsSmall<Block>
HWY_INLINE void dot_rows_of_blocks(RoundedRows a, const BandRows<Block>& rows, int64_t count, Vector* sums) {
  constexpr bool kHasOffsets = kFormatOf<Block>.has_offsets;
  const auto add = [&](int64_t b, int first, int64_t next) HWY_ATTR {
    const Words row = load_words(a.codes() + b * kSmallBlock + first, Whole{0});
    const Vector scales = by_word(a.scales()[b], a.scales()[next]);
    // What the offsets are multiplied by, or what the zero adds.
    const Words row_sums = add_block_dots<Block>(hn::Set(kU8, kHasOffsets ? 1 : kZeroOf<Block>), row, hn::Zero(kI32));
    HWY_UNROLL(4)
    for (int c = 0; c < kBands; ++c) {
      const Block& left = rows[c][b];
      const Block& right = rows[c][next];
      fetch_ahead<1>(&left);
      const Words dots = add_block_dots<Block>(load_codes(kU8, left, first, right), row,
                                               kHasOffsets ? hn::Zero(kI32) : hn::Neg(row_sums));
      sums[c] = hn::MulAdd(hn::ConvertTo(kF32, dots), hn::Mul(scales, widened_by_word(left.d, right.d)), sums[c]);
      if constexpr (kHasOffsets) {
        sums[c] = hn::MulAdd(hn::Mul(hn::ConvertTo(kF32, row_sums), scales), widened_by_word(left.m, right.m), sums[c]);
      }
    }
  };
  if constexpr (kVectorBytes > kSmallBlock) {
    for (int64_t b = 0; b + 1 < count; b += 2) add(b, 0, b + 1);
    if (count % 2 != 0) add(count - 1, 0, count - 1);  // a has zeros for the second
  } else {
    for (int64_t b = 0; b < count; ++b) {
      HWY_UNROLL(2)
      for (int first = 0; first < kSmallBlock; first += kVectorBytes) add(b, first, b);
    }
  }
}

/// Of a large block with block b of a's first row, in the lanes of a vector.
template <typename Block>
HWY_INLINE Vector dot_block(RoundedRows a, int64_t b, const Block& block) {
  constexpr int kGroup = kGroupOf<Block>;
  constexpr int kGroups = kLargeBlock / kGroup;
  constexpr int kGroupsAtOnce = std::min<int>(kGroups, kLanes);
  const hn::FixedTag<float, kGroupsAtOnce> tag;
  std::array<float, kGroups> scales;
  std::array<float, kGroups> offsets;
  unpack_scales(block, scales.data(), offsets.data());
  Vector sums = splat(0);
  HWY_UNROLL(2)
  for (int g = 0; g < kGroups; g += kGroupsAtOnce) {
    const auto own = hn::LoadU(tag, &scales[g]);
    const auto offset =
        kFormatOf<Block>.has_offsets ? hn::LoadU(tag, &offsets[g]) : hn::Mul(own, hn::Set(tag, -kZeroOf<Block>));
    const Vector shift =
        hn::ZeroExtendResizeBitCast(kF32, tag, hn::Mul(offset, hn::LoadU(tag, a.sums() + b * kGroups + g)));
    sums = g == 0 ? shift : hn::Add(sums, shift);
    const Vector factors = hn::ResizeBitCast(kF32, hn::Mul(own, hn::LoadU(tag, a.scales() + b * kGroups + g)));
    HWY_UNROLL(8)
    for (int i = 0; i < kGroupsAtOnce * kGroup; i += kVectorBytes) {
      const int first = g * kGroup + i;
      const Words row = load_words(a.codes() + b * kLargeBlock + first, Whole{0});
      const Words dots = add_block_dots<Block>(load_codes(kU8, block, first, block), row, hn::Zero(kI32));
      const Words groups = hn::ShiftRight<std::countr_zero<unsigned>(kGroup / 4)>(hn::Iota(kI32, i / 4));
      sums =
          hn::MulAdd(hn::ConvertTo(kF32, dots), hn::TableLookupLanes(factors, hn::IndicesFromVec(kF32, groups)), sums);
    }
  }
  return sums;
}

template <typename Block>
HWY_INLINE void dot_rows_of_blocks(RoundedRows a, const BandRows<Block>& rows, int64_t count, Vector* sums) {
  for (int64_t b = 0; b < count; ++b) {
    HWY_UNROLL(1)
    for (int c = 0; c < kBands; ++c) {
      fetch_ahead<sizeof(Block)>(&rows[c][b]);
      sums[c] = hn::Add(sums[c], dot_block(a, b, rows[c][b]));
    }
  }
}

/// The last row of b stands in for those after it.
template <typename Block>
HWY_NOINLINE HWY_FLATTEN void multiply_few_rows(const RoundedGemm& p) {
  const int64_t band = ceil_div(p.n, kBands);
  for (int64_t column = 0; column < band; ++column) {
    BandRows<Block> rows{};
    HWY_UNROLL(4)
    for (int c = 0; c < kBands; ++c) {
      rows[c] = reinterpret_cast<const Block*>(p.b.data + std::min(column + c * band, p.n - 1) * p.b.row_bytes);
    }
    for (int64_t r = 0; r < p.m; ++r) {
      Vector sums[kBands] = {splat(0), splat(0), splat(0), splat(0)};
      dot_rows_of_blocks(p.a.from(r), rows, p.k / kFormatOf<Block>.block, sums);
      HWY_UNROLL(4)
      for (int c = 0; c < kBands; ++c) p.sums[r][column + c * band] = hn::ReduceSum(kF32, sums[c]);
    }
  }
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
