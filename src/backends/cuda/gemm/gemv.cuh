#pragma once

#include "backends/cuda/elementwise/gelu.cuh"
#include "backends/cuda/runtime/overlap.cuh"

// What the GEMV kernels share. All are bound by latency, and for the LM head by reading the
// matrix. So a warp's first loads of it leave before the kernel waits for x, and in most layers those are all.

namespace whelp::cuda {

constexpr int kGemvWarps = 8;

/// What turns an element of x into (x − mean) · factor.
struct RowNorm {
  float mean = 0;
  float factor = 1;
};

/// What one result needs besides its sum.
struct EpilogueInputs {
  float scale = 1;
  float bias = 0;
  float other = 0;
};

template <typename T, typename Weight>
struct GemvProblem {
  using Op = op::Gemv;
  using Fused = op::FusedGemv;

  GemvProblem(const Fused& fused, const Instruction& call)
      : x(pointer<T>(call.inputs[Op::kX])),
        matrix(pointer<Weight>(call.inputs[Op::kMatrix])),
        scales(pointer<float>(call.inputs[Op::kScales])),
        bias(pointer<T>(call.inputs[Op::kBias])),
        norm_weight(pointer<float>(call.inputs[Fused::kNormWeight])),
        norm_bias(pointer<float>(call.inputs[Fused::kNormBias])),
        other(pointer(call.inputs[Fused::kOther])),
        y(pointer(call.outputs[0])),
        tokens(static_cast<int>(call.outputs[0].rows())),
        n(static_cast<int>(call.outputs[0].columns())),
        k(static_cast<int>(call.inputs[Op::kX].columns())),
        row_length(static_cast<int>(call.inputs[Op::kMatrix].row_bytes() / sizeof(Weight))),
        norm(fused.norm.value_or(op::LayerNorm{})),
        normed(fused.norm.has_value()),
        f32_result(call.outputs[0].dtype == DType::f32),
        finish(fused.finish) {}

  /// Past the end, these two give the last.
  __device__ const T* x_of(int token) const { return x + int64_t{min(token, tokens - 1)} * k; }
  __device__ const Weight* row_of(int row) const { return matrix + int64_t{min(row, n - 1)} * row_length; }

  __device__ void prefetch_vectors(int row) const {
    if (scales != nullptr) prefetch(scales + min(row, n - 1));
    if (bias != nullptr) prefetch(bias + min(row, n - 1));
    if (norm_weight != nullptr && threadIdx.x * kWarp < k) prefetch(norm_weight + threadIdx.x * kWarp);
    if (norm_bias != nullptr && threadIdx.x * kWarp < k) prefetch(norm_bias + threadIdx.x * kWarp);
  }

  /// By a whole warp, or a whole block.
  template <int N, bool kByBlock = false>
  __device__ RowNorm norm_of(int token) const {
    const int threads = kByBlock ? blockDim.x : kWarp;
    const int thread = kByBlock ? threadIdx.x : threadIdx.x % kWarp;
    const auto mean_of = [&](auto term) {
      float sum = 0;
#pragma unroll 4
      for (int c = thread * N; c < k; c += threads * N) {
        const Floats<N> values = load<N>(x_of(token) + c);
#pragma unroll
        for (int i = 0; i < N; ++i) sum += term(values[i]);
      }
      if (kByBlock) __syncthreads();
      return (kByBlock ? block_sum(sum) : lanes_sum(sum)) / static_cast<float>(k);
    };
    const float mean = norm.centered ? mean_of([](float value) { return value; }) : 0;
    return {mean, rsqrtf(mean_of([=](float value) { return (value - mean) * (value - mean); }) + norm.epsilon)};
  }

  template <int N>
  __device__ Floats<N> load_x(int token, int column, const RowNorm& own) const {
    Floats<N> values = load<N>(x_of(token) + column);
    if (!normed) return values;
    const Floats<N> gain = norm_weight != nullptr ? load<N>(norm_weight + column) : filled<N>(1);
    const Floats<N> shift = norm_bias != nullptr ? load<N>(norm_bias + column) : filled<N>(0);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = (values[i] - own.mean) * own.factor * gain[i] + shift[i];
    return values;
  }

  __device__ EpilogueInputs epilogue_inputs(int token, int row) const {
    const int64_t place = int64_t{token} * n + row;
    return {scales != nullptr ? scales[row] : 1, bias != nullptr ? static_cast<float>(bias[row]) : 0,
            other == nullptr ? 0
            : f32_result     ? static_cast<const float*>(other)[place]
                             : static_cast<float>(static_cast<const T*>(other)[place])};
  }

  __device__ void write(int token, int row, float sum, const EpilogueInputs& own) const {
    const float linear = sum * own.scale + own.bias;
    const float result = finish == Fused::Finish::gelu        ? gelu(linear)
                         : finish == Fused::Finish::silu_gate ? own.other * sigmoid(own.other) * linear
                                                              : own.other + linear;
    const int64_t place = int64_t{token} * n + row;
    if (f32_result) {
      static_cast<float*>(y)[place] = result;
    } else {
      static_cast<T*>(y)[place] = static_cast<T>(result);
    }
  }

  const T* x;
  const Weight* matrix;
  const float* scales;
  const T* bias;
  const float* norm_weight;
  const float* norm_bias;
  const void* other;
  void* y;
  int tokens, n, k, row_length;
  op::LayerNorm norm;
  bool normed, f32_result;
  Fused::Finish finish;
  /// Split-K: so many neighbouring warps share the same rows of the matrix, and take its columns in turn.
  int k_splits = 1;
};

/// On the tensor cores. Empty if the problem does not suit them.
Launch gemv_on_tensor_cores(const Context& context, const op::FusedGemv& fused, const Instruction& call);

}  // namespace whelp::cuda
