// Matmuls whose one large operand comes from memory and is read once: a layer's matrix, or the keys and values.

#if defined(WHELP_CPU_SIMD_STREAMS_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_STREAMS_INL_H
#undef WHELP_CPU_SIMD_STREAMS_INL_H
#else
#define WHELP_CPU_SIMD_STREAMS_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>

#include "backends/cpu/simd/decoding.h"
#include "backends/cpu/simd/lanes-inl.h"
#include "graph/ops/decoding.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

constexpr int64_t kLineBytes = 64;
/// With the three vectors that they reuse and one more, so many sums fill 16 registers.
constexpr int kTileSums = 12;

template <typename T, typename Place>
HWY_INLINE Vector load_weights(const T* row, Place at) {
  if constexpr (hwy::IsSame<T, int8_t>()) {
    return hn::ConvertTo(kF32, hn::PromoteTo(kI32, load_stored<T>(row, at)));
  } else {
    return load<T>(row, at);
  }
}

/// Fetches kCount elements that lie `ahead` bytes further on. They need not exist.
template <int64_t kCount, typename T>
HWY_INLINE void prefetch(const T* elements, int64_t ahead) {
  HWY_UNROLL(4)
  for (int64_t byte = 0; byte < kCount * int64_t{sizeof(T)}; byte += kLineBytes) {
    hwy::Prefetch(reinterpret_cast<const char*>(elements) + ahead + byte);
  }
}

/// Calls visit<rows>(first) for tiles of at most kMost rows that cover those from `first` to `end`.
template <int kMost, typename Visitor>
HWY_INLINE void for_each_tile(int64_t first, int64_t end, Visitor visit) {
  // A last row on its own would be slow, so smaller tiles take over before it comes to that.
  for (; first + kMost <= end && (kMost <= 2 || first + kMost + 1 != end); first += kMost) {
    visit.template operator()<kMost>(first);
  }
  if constexpr (kMost > 1) for_each_tile<kMost - 1>(first, end, visit);
}

template <typename T>
struct DotTile {
  Floats a;
  const T* b;
  int64_t b_stride;
  int64_t k;
  int64_t ahead;
  /// That of row r of a and row c of b goes to sums[r][c · sums_step].
  Floats sums;
  int64_t sums_step;
};

/// The dot products of kRows rows of a with kColumns rows of b.
template <int kRows, int kColumns, typename T>
HWY_INLINE void dot_tile(const DotTile<T>& tile) {
  // One row alone has too few sums to hide the latency of adding to them, so it splits each in two.
  constexpr int kTerms = kRows == 1 ? 2 : 1;
  constexpr int64_t kStep = std::max<int64_t>(kLineBytes / sizeof(T), kTerms * kLanes);
  Vector sums[kTerms][kRows][kColumns];
  HWY_UNROLL(12)
  for (int i = 0; i < kTerms * kRows * kColumns; ++i)
    sums[i % kTerms][i / kTerms % kRows][i / kTerms / kRows] = splat(0);

  const float* a = tile.a.data;
  const T* b = tile.b;
  const auto add = [&](int term, auto at) HWY_ATTR {
    Vector weights[kColumns];
    HWY_UNROLL(4)
    for (int c = 0; c < kColumns; ++c) weights[c] = load_weights(b + c * tile.b_stride, at);
    HWY_UNROLL(4)
    for (int r = 0; r < kRows; ++r) {
      const Vector factors = load(a + r * tile.a.stride, at);
      HWY_UNROLL(4)
      for (int c = 0; c < kColumns; ++c) sums[term][r][c] = hn::MulAdd(factors, weights[c], sums[term][r][c]);
    }
  };
  for (int64_t steps = tile.k / kStep; steps > 0; --steps, a += kStep, b += kStep) {
    if (tile.ahead != 0) {
      HWY_UNROLL(4)
      for (int c = 0; c < kColumns; ++c) prefetch<kStep>(b + c * tile.b_stride, tile.ahead);
    }
    HWY_UNROLL(8)
    for (int64_t index = 0; index < kStep; index += kTerms * kLanes) {
      add(0, Whole{index});
      if constexpr (kTerms == 2) add(1, Whole{index + kLanes});
    }
  }
  for_each_vector(tile.k % kStep, [&](auto at) HWY_ATTR { add(0, at); });

  HWY_UNROLL(4)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int c = 0; c < kColumns; ++c) {
      const Vector sum = kTerms == 1 ? sums[0][r][c] : hn::Add(sums[0][r][c], sums[kTerms - 1][r][c]);
      tile.sums[r][c * tile.sums_step] = hn::ReduceSum(kF32, sum);
    }
  }
}

/// A core reads a third more from memory in a few distant streams than in one. So b is cut into kStreams bands, and a
/// tile takes a row of each.
template <typename T, int kMostRows, int kStreams>
HWY_NOINLINE HWY_FLATTEN void multiply_bands(const SkinnyGemm& p) {
  constexpr int64_t kLeastAhead = 8 * kLineBytes;
  // Later tiles find their rows in the cache, which leaves time to fetch the whole of the next ones.
  const int64_t ahead = std::max<int64_t>(kLeastAhead, p.m > kMostRows ? p.b_stride * sizeof(T) : 0);
  const int64_t band = p.n / kStreams;
  const auto multiply = [&]<int kColumns>(int64_t column) HWY_ATTR {
    const T* b = static_cast<const T*>(p.b) + column * p.b_stride;
    for_each_tile<kMostRows>(0, p.m, [&]<int kRows>(int64_t row) HWY_ATTR {
      const Floats sums{p.sums[row] + column, p.sums.stride};
      dot_tile<kRows, kColumns, T>({{p.a[row], p.a.stride}, b, band * p.b_stride, p.k, ahead, sums, band});
    });
  };
  for (int64_t column = 0; column < band; ++column) multiply.template operator()<kStreams>(column);
  for (int64_t column = band * kStreams; column < p.n; ++column) multiply.template operator()<1>(column);
}

template <typename T>
void gemv(SkinnyGemm gemm) {
  gemm.m <= 2 ? multiply_bands<T, 2, 4>(gemm) : multiply_bands<T, 4, kTileSums / 4>(gemm);
}

/// The softmax is brought up to date once for so many keys, while the next ones are fetched.
constexpr int64_t kKeyBlock = 32;
/// A tile of attention has this many keys, or vectors of a value.
constexpr int kTileWidth = 4;

/// Fetches a stretch of memory bit by bit, in four streams, while the arithmetic reads the one before in any order.
class Fetcher {
 public:
  HWY_INLINE Fetcher(const void* first, int64_t bytes) : first_(static_cast<const char*>(first)), quarter_(bytes / 4) {}

  HWY_INLINE void advance(int64_t bytes) {
    due_ = std::min(due_ + bytes / 4, quarter_);
    for (; done_ < due_; done_ += kLineBytes) {
      HWY_UNROLL(4)
      for (int stream = 0; stream < 4; ++stream) hwy::Prefetch(first_ + stream * quarter_ + done_);
    }
  }

  [[nodiscard]] HWY_INLINE bool is_done() const { return due_ == quarter_; }

  /// With no arithmetic in between, a chip would drop most prefetches. It cannot drop loads.
  HWY_INLINE void read_all() const {
    const volatile char* bytes = first_;
    for (int64_t line = 0; line < quarter_; line += kLineBytes) {
      HWY_UNROLL(4)
      for (int stream = 0; stream < 4; ++stream) static_cast<void>(bytes[stream * quarter_ + line]);
    }
  }

 private:
  const char* first_;
  int64_t quarter_;
  int64_t due_ = 0;
  int64_t done_ = 0;
};

/// Up to kKeyBlock rows of keys and values, from a position on. They lie in one run of the pool, or in two.
template <typename T>
struct KeyRows {
  struct Run {
    const T* rows = nullptr;
    int64_t count = 0;
  };

  HWY_INLINE KeyRows(const CacheScan& scan, int64_t position) : stride(2 * scan.heads / scan.group * scan.head_size) {
    constexpr int64_t kBlockTokens = op::CachedAttention::kBlockTokens;
    static_assert(kKeyBlock <= kBlockTokens);
    const int64_t end = std::min(position + kKeyBlock, scan.end);
    for (Run& run : runs) {
      if (position >= end) break;
      const int64_t within = position % kBlockTokens;
      run.rows = static_cast<const T*>(scan.pool) +
                 (scan.block_table[position / kBlockTokens] * kBlockTokens + within) * stride;
      run.count = std::min(end - position, kBlockTokens - within);
      position += run.count;
    }
  }

  [[nodiscard]] HWY_INLINE std::array<Fetcher, 2> fetchers() const {
    const int64_t row_bytes = stride * sizeof(T);
    return {Fetcher(runs[0].rows, runs[0].count * row_bytes), Fetcher(runs[1].rows, runs[1].count * row_bytes)};
  }

  int64_t stride;
  std::array<Run, 2> runs{};
};

/// kHeads heads that share their keys and values, and a block of those.
template <typename T, int kHeads>
class BlockAttention {
 public:
  HWY_INLINE BlockAttention(const CacheScan& scan, int64_t first_head, const KeyRows<T>& keys,
                            std::array<Fetcher, 2>& next)
      : scan_(scan),
        keys_(keys),
        next_(next),
        first_head_(first_head),
        column_(first_head / scan.group * scan.head_size) {}

  HWY_INLINE void add_to_result() {
    score();
    for (int h = 0; h < kHeads; ++h) weigh(h);
    int64_t start = 0;
    for (; start + kTileWidth * kLanes <= scan_.head_size; start += kTileWidth * kLanes) {
      mix<kTileWidth>(start, Whole{0});
    }
    for_each_vector(scan_.head_size - start, [&](auto at) HWY_ATTR { mix<1>(start, at); });
  }

 private:
  HWY_INLINE void fetch(int64_t bytes) { next_[next_[0].is_done() ? 1 : 0].advance(bytes); }

  HWY_INLINE void score() {
    const Floats queries{scan_.queries + first_head_ * scan_.head_size, scan_.head_size};
    const int64_t stride = keys_.stride;
    float* scores = weights_.data();
    for (const auto& run : keys_.runs) {
      const auto tile = [&](int64_t key) HWY_ATTR {
        const T* first = run.rows + key * stride + column_;
        return DotTile<T>{queries, first, stride, scan_.head_size, 0, {scores + key, kKeyBlock}, 1};
      };
      int64_t key = 0;
      for (; key + kTileWidth <= run.count; key += kTileWidth) {
        fetch(kTileWidth * scan_.head_size * sizeof(T));
        dot_tile<kHeads, kTileWidth>(tile(key));
      }
      for (; key < run.count; ++key) dot_tile<kHeads, 1>(tile(key));
      scores += run.count;
    }
  }

  /// Turns a head's scores into weights.
  HWY_INLINE void weigh(int h) {
    float* weights = &weights_[h * kKeyBlock];
    float& top = scan_.result.tops[first_head_ + h];
    float& sum = scan_.result.sums[first_head_ + h];
    std::fill(weights + keys_.runs[0].count + keys_.runs[1].count, weights + kKeyBlock, kMinusInfinity);
    Vector tops = splat(top);
    for (Whole at{0}; at.index < kKeyBlock; at.index += kLanes) tops = hn::Max(tops, load(weights, at));
    tops = hn::MaxOfLanes(kF32, tops);

    Vector sums = splat(0);
    for (Whole at{0}; at.index < kKeyBlock; at.index += kLanes) {
      const Vector weight = exp_bounded(hn::Sub(load(weights, at), tops));
      sums = hn::Add(sums, weight);
      store(weight, weights, at);
    }
    fading_[h] = hn::GetLane(exp_bounded(hn::Sub(splat(top), tops)));
    sum = sum * fading_[h] + hn::ReduceSum(kF32, sums);
    top = hn::GetLane(tops);
  }

  template <int kVectors, typename Place>
  HWY_INLINE void mix(int64_t start, Place at) {
    const Floats mixed{scan_.result.mixed + first_head_ * scan_.head_size + start, scan_.head_size};
    Vector sums[kHeads][kVectors];
    HWY_UNROLL(4)
    for (int h = 0; h < kHeads; ++h) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums[h][v] = hn::Mul(load(mixed[h] + v * kLanes, at), splat(fading_[h]));
    }
    const int64_t stride = keys_.stride;
    int64_t key = 0;
    for (const auto& run : keys_.runs) {
      if (run.count == 0) break;
      const T* values = run.rows + column_ + stride / 2 + start;
      for (const int64_t end = key + run.count; key < end; ++key, values += stride) {
        if (key % 4 == 0) fetch(4 * kVectors * kLanes * sizeof(T));
        HWY_UNROLL(4)
        for (int v = 0; v < kVectors; ++v) {
          const Vector value = load<T>(values + v * kLanes, at);
          HWY_UNROLL(4)
          for (int h = 0; h < kHeads; ++h) {
            sums[h][v] = hn::MulAdd(splat(weights_[h * kKeyBlock + key]), value, sums[h][v]);
          }
        }
      }
    }
    HWY_UNROLL(4)
    for (int h = 0; h < kHeads; ++h) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) store(sums[h][v], mixed[h] + v * kLanes, at);
    }
  }

  const CacheScan& scan_;
  const KeyRows<T>& keys_;
  std::array<Fetcher, 2>& next_;
  int64_t first_head_;
  int64_t column_;
  std::array<float, kHeads * kKeyBlock> weights_;
  /// What a new top leaves of the weights of earlier blocks.
  std::array<float, kHeads> fading_;
};

template <typename T>
HWY_FLATTEN void scan_cache(CacheScan scan) {
  std::fill_n(scan.result.tops, scan.heads, kMinusInfinity);
  std::fill_n(scan.result.sums, scan.heads, 0.F);
  std::fill_n(scan.result.mixed, scan.heads * scan.head_size, 0.F);
  for (const Fetcher& first : KeyRows<T>(scan, scan.begin).fetchers()) first.read_all();
  for (int64_t position = scan.begin; position < scan.end; position += kKeyBlock) {
    const KeyRows<T> keys(scan, position);
    std::array next = KeyRows<T>(scan, position + kKeyBlock).fetchers();
    for (int64_t head = 0; head < scan.heads; head += scan.group) {
      for_each_tile<kTileSums / kTileWidth>(0, scan.group, [&]<int kHeads>(int64_t first) HWY_ATTR {
        BlockAttention<T, kHeads>(scan, head + first, keys, next).add_to_result();
      });
    }
  }
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
