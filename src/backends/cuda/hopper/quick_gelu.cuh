#pragma once

#include "backends/cuda/elementwise/gelu.cuh"

// An epilogue is bound by how many instructions it has. GELU through the hardware's tanh takes half as many as in
// gelu.cuh, and is good to about 2^-11: enough for bf16 and fp8 alone. A factor comes free.

namespace whelp::cuda::hopper {

__device__ inline float gelu_tanh(float x, float square) {
  return quick_tanh(x * fmaf(kGeluCubic / 2, square, kGeluLinear / 2));
}

__device__ inline float quick_gelu(float x, float factor = 1) {
  const float half = x * (factor / 2);
  return fmaf(half, gelu_tanh(x, x * x), half);
}

__device__ inline float quick_gelu_slope(float x, float factor = 1) {
  const float square = x * x;
  const float t = gelu_tanh(x, square);
  const float steepness = x * fmaf(factor * (3 * kGeluCubic / 4), square, factor * (kGeluLinear / 4));
  return fmaf(fmaf(-t, t, 1), steepness, fmaf(t, factor / 2, factor / 2));
}

}  // namespace whelp::cuda::hopper
