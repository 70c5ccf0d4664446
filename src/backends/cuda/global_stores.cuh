#pragma once

#include "backends/cuda/vectors.cuh"

namespace whelp::cuda {

/// As `store`, to global memory. In loops and branches the compiler may split a plain store into words, each of which
/// then writes a part of a sector. It leaves these whole.
template <typename T, typename From, int N>
__device__ void store_global(T* target, const Vector<From, N>& values) {
  using W = Word<sizeof(T) * N>;
  const Vector<T, N> rounded = cast<T>(values);
#pragma unroll
  for (size_t i = 0; i < sizeof rounded / sizeof(W); ++i) {
    __stwb(reinterpret_cast<W*>(target) + i, reinterpret_cast<const W*>(&rounded)[i]);
  }
}

}  // namespace whelp::cuda
