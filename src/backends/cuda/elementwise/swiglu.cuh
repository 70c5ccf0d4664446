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

/// The two above or, with kGelu, GeGLU's.
template <bool kGelu>
struct Glu {
  __device__ static float value(float gate, float up) { return kGelu ? gelu(gate) * up : silu_gate(gate, up); }

  __device__ static SiluGateGradients gradients(float dy, float gate, float up) {
    if constexpr (kGelu) return {dy * up * gelu_slope(gate), dy * gelu(gate)};
    return silu_gate_gradients(dy, gate, up);
  }
};

}  // namespace whelp::cuda
