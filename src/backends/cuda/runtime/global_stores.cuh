#pragma once

#include "backends/cuda/runtime/vectors.cuh"

namespace whelp::cuda {

/// As `store`, to global memory. In loops and branches the compiler may split a plain store into words, each of which
/// then writes a part of a sector. It leaves these whole.
template <typename T, typename From, int N>
__device__ void store_global(T* target, const Vector<From, N>& values) {
  const Vector<T, N> rounded = cast<T>(values);
  const auto* words = reinterpret_cast<const uint32_t*>(&rounded);
  if constexpr (sizeof rounded >= 16) {
#pragma unroll
    for (size_t i = 0; i < sizeof rounded / 4; i += 4) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(reinterpret_cast<uint32_t*>(target) + i),
                   "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3])
                   : "memory");
    }
  } else if constexpr (sizeof rounded == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(target), "r"(words[0]), "r"(words[1]) : "memory");
  } else {
    copy_words<T, N>(target, &rounded);
  }
}

}  // namespace whelp::cuda
