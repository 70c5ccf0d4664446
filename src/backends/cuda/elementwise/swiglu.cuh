#pragma once

#include "backends/cuda/elementwise/gelu.cuh"

namespace whelp::cuda {

__device__ inline float silu_gate(float gate, float up) { return gate * sigmoid(gate) * up; }

struct SiluGateGradients {
  float dgate, dup;
};

__device__ inline SiluGateGradients silu_gate_gradients(float dy, float gate, float up) {
  const float s = sigmoid(gate);
  const float silu = gate * s;
  return {dy * up * (s + silu * (1 - s)), dy * silu};
}

}  // namespace whelp::cuda
