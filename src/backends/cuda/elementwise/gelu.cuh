#pragma once

#include "backends/cuda/runtime/vectors.cuh"

// GELU's tanh form, as x · sigmoid(2u). An exponential that overflows gives the right limit.

namespace whelp::cuda {

constexpr float kGeluLinear = 1.5957691216F;  // 2 √(2 / π)
constexpr float kGeluCubic = kGeluLinear * 0.044715F;

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + exp_of(-x)); }

__device__ inline float gelu_gate(float x) { return sigmoid(x * (kGeluLinear + kGeluCubic * x * x)); }

__device__ inline float gelu(float x) { return x * gelu_gate(x); }

__device__ inline float gelu_slope(float x) {
  const float gate = gelu_gate(x);
  return gate + gate * (1 - gate) * x * (kGeluLinear + 3 * kGeluCubic * x * x);
}

}  // namespace whelp::cuda
