#pragma once

#include "backends/cuda/experts/problem.h"
#include "backends/cuda/runtime/vectors.cuh"

// How the portable kernels read the experts' matrices, and write their results.

namespace whelp::cuda {

template <typename Weight>
__device__ Floats<8> widened(const Vector<Weight, 8>& weights) {
  if constexpr (std::is_same_v<Weight, int8_t>) {
    // Converting integers is slow. With 128 added, a code can be the low byte of the float 2^23.
    Floats<8> result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t raised = reinterpret_cast<const uint32_t*>(&weights)[i / 4] ^ 0x80808080U;
      result[i] = __uint_as_float(__byte_perm(raised, 0x4b000000U, 0x7650 + i % 4)) - (0x1p23F + 128);
    }
    return result;
  } else {
    return cast<float>(weights);
  }
}

/// What an element of the result is to become.
__device__ inline float total_at(const GroupedOuterProducts& p, int64_t place, float sum) {
  return p.factor * sum + (p.accumulate ? p.result[place] : 0);
}

template <typename T>
__device__ void write_at(const GroupedMatmul& p, int slot, int column, float sum) {
  T& result = static_cast<T*>(p.y)[int64_t{slot} * p.n + column];
  result = static_cast<T>(p.factor * sum + (p.accumulate ? static_cast<float>(result) : 0));
}

}  // namespace whelp::cuda
