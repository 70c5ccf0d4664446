// GEMMs of a matrix with panels, and the packing of those.

#if defined(WHELP_CPU_SIMD_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_PANELS_INL_H
#undef WHELP_CPU_SIMD_PANELS_INL_H
#else
#define WHELP_CPU_SIMD_PANELS_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <utility>

#include "backends/cpu/simd/lanes-inl.h"
#include "backends/cpu/simd/panels.h"
#include "core/arithmetic.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

constexpr int64_t kPanel = 2 * kLanes;
static_assert(kWidestPanel % kPanel == 0);

/// The panel that starts at a column, among panels of k rows.
template <typename T>
HWY_INLINE T* panel_at(T* panels, int64_t column, int64_t k) {
  return panels + column * round_up(k, kPanelDepthUnit);
}

/// The place of a vector that may lie partly or wholly past the end of a row.
HWY_INLINE Tail clipped(int64_t index, int64_t count) {
  return {std::min(index, count), static_cast<size_t>(std::clamp<int64_t>(count - index, 0, kLanes))};
}

template <typename T>
HWY_FLATTEN void pack_straight(const void* b, int64_t stride, int64_t n, int64_t k, float* panels) {
  constexpr int64_t kRowsAhead = 4;
  for (int64_t l = 0; l < k; ++l) {
    const T* row = static_cast<const T*>(b) + l * stride;
    const T* later = l + kRowsAhead < k ? row + kRowsAhead * stride : row;
    const auto copy = [&](int64_t column, auto left, auto right) HWY_ATTR {
      float* target = panel_at(panels, column, k) + l * kPanel;
      hwy::Prefetch(later + column);
      store(load<T>(row, left), target, Whole{0});
      store(load<T>(row, right), target, Whole{kLanes});
    };
    int64_t column = 0;
    for (; column + kPanel <= n; column += kPanel) copy(column, Whole{column}, Whole{column + kLanes});
    if (column < n) copy(column, clipped(column, n), clipped(column + kLanes, n));
  }
}

/// Turns four rows of four into four rows of a panel. Only the first `rows` and `depth` are read, and the rest are 0.
template <typename T>
HWY_INLINE void transpose_square(const T* source, int64_t stride, int64_t rows, int64_t depth, float* target) {
  const hn::Full128<float> four;
  const hn::Rebind<T, decltype(four)> stored;
  const auto row = [&](int64_t r) HWY_ATTR {
    if (r >= rows) return hn::Zero(four);
    const auto values =
        depth >= 4 ? hn::LoadU(stored, source + r * stride) : hn::LoadN(stored, source + r * stride, depth);
    if constexpr (hwy::IsSame<T, float>()) {
      return values;
    } else {
      return hn::PromoteTo(four, values);
    }
  };
  const auto low_even = hn::InterleaveLower(four, row(0), row(2));
  const auto low_odd = hn::InterleaveLower(four, row(1), row(3));
  const auto high_even = hn::InterleaveUpper(four, row(0), row(2));
  const auto high_odd = hn::InterleaveUpper(four, row(1), row(3));
  hn::StoreU(hn::InterleaveLower(four, low_even, low_odd), four, target);
  hn::StoreU(hn::InterleaveUpper(four, low_even, low_odd), four, target + kPanel);
  hn::StoreU(hn::InterleaveLower(four, high_even, high_odd), four, target + 2 * kPanel);
  hn::StoreU(hn::InterleaveUpper(four, high_even, high_odd), four, target + 3 * kPanel);
}

/// It only moves the bits of f32, so it packs any 32-bit words.
template <typename T>
HWY_FLATTEN void pack_transposed(const void* b, int64_t stride, int64_t n, int64_t k, float* panels) {
  for (int64_t column = 0; column < round_up(n, kPanel); column += 4) {
    const T* source = static_cast<const T*>(b) + std::min(column, n - 1) * stride;
    const T* later = column + 8 <= n ? source + 4 * stride : source;
    float* target = panel_at(panels, column - column % kPanel, k) + column % kPanel;
    int64_t l = 0;
    for (; column + 4 <= n && l + 4 <= k; l += 4) {
      hwy::Prefetch(later + l / 4 % 4 * stride + l);
      transpose_square(source + l, stride, 4, 4, target + l * kPanel);
    }
    for (; l < k; l += 4) transpose_square(source + l, stride, n - column, k - l, target + l * kPanel);
  }
}

class Prefetcher {
 public:
  HWY_INLINE explicit Prefetcher(const Lookaheads& next) : rest_(next[0]), second_(next[1]) {
    if (rest_.rows == 0) std::swap(rest_, second_);
  }

  HWY_INLINE void step() {
    if (rest_.rows <= 0) return;
    __builtin_prefetch(rest_.row + offset_, 0, 2);
    offset_ += 64;
    if (offset_ < rest_.row_bytes) return;
    offset_ = 0;
    if (--rest_.rows > 0) {
      rest_.row += rest_.stride;
    } else {
      std::swap(rest_, second_);
    }
  }

 private:
  Lookahead rest_, second_;
  int64_t offset_ = 0;
};

/// Multiplies kRows rows of a by every panel, with all the sums of one panel in registers.
template <int kRows, bool kTransposed>
HWY_NOINLINE HWY_FLATTEN void multiply_strip(const PanelGemm& p, int64_t first, Prefetcher& prefetcher) {
  constexpr int kUnrolled = 8;
  const int64_t row_step = kTransposed ? 1 : p.a.stride;
  const int64_t depth_step = kTransposed ? p.a.stride : 1;
  for (int64_t column = 0; column < p.n && column - first - kRows + 1 < p.reach; column += kPanel) {
    Vector sums[kRows][2];
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = splat(0);
    const float* a = p.a.data + first * row_step;
    const float* b = panel_at(p.panels, column, p.k);
    const auto add_term = [&]() HWY_ATTR {
      const Vector left = load(b, Whole{0});
      const Vector right = load(b, Whole{kLanes});
      HWY_UNROLL(8)
      for (int r = 0; r < kRows; ++r) {
        const Vector factor = splat(a[r * row_step]);
        sums[r][0] = hn::MulAdd(factor, left, sums[r][0]);
        sums[r][1] = hn::MulAdd(factor, right, sums[r][1]);
      }
      a += depth_step;
      b += kPanel;
    };
    int64_t terms = p.k;
    for (; terms >= kUnrolled; terms -= kUnrolled) {
      prefetcher.step();
      HWY_UNROLL(8)
      for (int l = 0; l < kUnrolled; ++l) add_term();
    }
    for (; terms > 0; --terms) add_term();

    const auto finish = [&](auto left, auto right) HWY_ATTR {
      HWY_UNROLL(8)
      for (int r = 0; r < kRows; ++r) {
        float* c = p.c[first + r];
        store(p.accumulate ? hn::Add(sums[r][0], load(c, left)) : sums[r][0], c, left);
        store(p.accumulate ? hn::Add(sums[r][1], load(c, right)) : sums[r][1], c, right);
      }
    };
    if (column + kPanel <= p.n) {
      finish(Whole{column}, Whole{column + kLanes});
    } else {
      finish(clipped(column, p.n), clipped(column + kLanes, p.n));
    }
  }
}

template <bool kTransposed>
void multiply_strips(const PanelGemm& gemm) {
  Prefetcher prefetcher(gemm.next);
  int64_t row = 0;
  for (; row + 6 <= gemm.m && row + 8 != gemm.m; row += 6) multiply_strip<6, kTransposed>(gemm, row, prefetcher);
  for (; row + 4 <= gemm.m; row += 4) multiply_strip<4, kTransposed>(gemm, row, prefetcher);
  for (; row < gemm.m; ++row) multiply_strip<1, kTransposed>(gemm, row, prefetcher);
}

inline void multiply_panels(PanelGemm gemm) {
  gemm.transpose_a ? multiply_strips<true>(gemm) : multiply_strips<false>(gemm);
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
