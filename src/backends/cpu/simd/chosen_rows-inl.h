// GEMMs with only the rows of the neurons that fired.

#if defined(WHELP_CPU_SIMD_CHOSEN_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)  // once for each target
#ifdef WHELP_CPU_SIMD_CHOSEN_ROWS_INL_H
#undef WHELP_CPU_SIMD_CHOSEN_ROWS_INL_H
#else
#define WHELP_CPU_SIMD_CHOSEN_ROWS_INL_H
#endif

#include <hwy/cache_control.h>

#include "backends/cpu/simd/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {

template <typename T, bool kPositive>
HWY_FLATTEN ChosenRows choose(const void* x, int64_t count, ChosenRows lists) {
  auto indices = hn::Iota(kI32, 0);
  lists.count = 0;
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Vector value = load<T>(x, at);
    const auto chosen = kPositive ? hn::Gt(value, splat(0)) : hn::Not(hn::Eq(value, splat(0)));
    hn::CompressStore(value, chosen, kF32, lists.factors + lists.count);
    lists.count += hn::CompressStore(indices, hn::RebindMask(kI32, chosen), kI32, lists.indices + lists.count);
    indices = hn::Add(indices, hn::Set(kI32, kLanes));
  });
  return lists;
}

/// Calls visit(index, factor, row, a later row). No chip can guess which rows come next, so the visitor prefetches the
/// later one as it goes along.
template <typename T, typename Visitor>
HWY_INLINE void for_each_chosen(ChosenRows rows, T* matrix, int64_t width, Visitor visit) {
  constexpr int64_t kBytesAhead = 2048;
  const int64_t ahead = 1 + kBytesAhead / (width * int64_t{sizeof(T)});
  for (int64_t j = 0; j < rows.count; ++j) {
    const int64_t index = rows.indices[j];
    visit(index, rows.factors[j], matrix + index * width,
          matrix + rows.indices[std::min(j + ahead, rows.count - 1)] * width);
  }
}

template <typename T>
HWY_FLATTEN void dot_chosen(ChosenRows rows, const void* matrix, const float* x, float* dots, int64_t width) {
  const auto dot = [&](int64_t index, float, const T* row, const T* later) HWY_ATTR {
    Vector sum = splat(0);
    for_each_vector(width, [&](auto at) HWY_ATTR {
      hwy::Prefetch(later + at.index);
      sum = hn::MulAdd(load<T>(row, at), load(x, at), sum);
    });
    dots[index] = hn::ReduceSum(kF32, sum);
  };
  for_each_chosen(rows, static_cast<const T*>(matrix), width, dot);
}

template <typename T>
HWY_FLATTEN void mix_chosen(ChosenRows rows, const void* matrix, float* sums, int64_t width) {
  const auto mix = [&](int64_t, float factor, const T* row, const T* later) HWY_ATTR {
    for_each_vector(width, [&](auto at) HWY_ATTR {
      hwy::Prefetch(later + at.index);
      store(hn::MulAdd(splat(factor), load<T>(row, at), load(sums, at)), sums, at);
    });
  };
  for_each_chosen(rows, static_cast<const T*>(matrix), width, mix);
}

HWY_FLATTEN inline void recall_and_learn(ChosenRows rows, float* state, const float* x, float* sums, int64_t width) {
  for_each_chosen(rows, state, width, [&](int64_t, float factor, float* row, const float* later) HWY_ATTR {
    for_each_vector(width, [&](auto at) HWY_ATTR {
      hwy::Prefetch(later + at.index);
      const Vector before = load(row, at);
      store(hn::MulAdd(splat(factor), before, load(sums, at)), sums, at);
      store(hn::MulAdd(splat(factor), load(x, at), before), row, at);
    });
  });
}

HWY_FLATTEN inline void recall_packed(ChosenRows rows, PackedRows state, float* sums, int64_t width) {
  const auto mix = [&](int64_t index, float factor, const int8_t* row, const int8_t* later) HWY_ATTR {
    const int64_t first = state.first + index * width;
    const float* scale = state.scales + first / state.block;
    int64_t end = state.block - first % state.block;
    for (int64_t begin = 0; begin < width; begin = end, end += state.block, ++scale) {
      hwy::Prefetch(later + begin);
      const Vector weight = splat(factor * *scale);
      for_each_vector(std::min(end, width) - begin, [&](auto at) HWY_ATTR {
        store(hn::MulAdd(weight, load_integers(row + begin, at), load(sums + begin, at)), sums + begin, at);
      });
    }
  };
  for_each_chosen(rows, state.codes + state.first, width, mix);
}

}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
