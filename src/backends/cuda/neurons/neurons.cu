#include <algorithm>

#include "backends/cuda/runtime/spans.cuh"
#include "core/paired_mask.h"
#include "core/rotation.h"

// Passes over neuron tensors, all bound by memory. A block takes a token, so that what belongs to the token (its mask,
// its angles) is found once.

namespace whelp::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 2;

/// NaN stays NaN.
__device__ float relu(float x) { return x < 0 ? 0 : x; }

/// A vector's pairs at one position. All heads share it.
template <int N>
class Rotator {
 public:
  /// A sign of −1 rotates back.
  __device__ Rotator(const uint64_t* turns_per_position, int32_t position, float sign) {
#pragma unroll
    for (int j = 0; j < N / 2; ++j) cos_sin_[j] = cosine_and_sine(turns_per_position[j], position, sign);
  }

  __device__ Floats<N> operator()(const Floats<N>& x) const {
    Floats<N> rotated;
#pragma unroll
    for (int j = 0; j < N / 2; ++j) {
      rotated[2 * j] = x[2 * j] * cos_sin_[j].x - x[2 * j + 1] * cos_sin_[j].y;
      rotated[2 * j + 1] = x[2 * j + 1] * cos_sin_[j].x + x[2 * j] * cos_sin_[j].y;
    }
    return rotated;
  }

 private:
  float2 cos_sin_[N / 2];
};

template <typename T>
struct Rotation {
  const T* u;
  const T* dkeys;  // for the gradient
  const int32_t* positions;
  T* result;
  float* fired;  // or null
  int heads;
  int neurons;
  bool accumulate;
};

template <typename T, int N, bool kGradient>
__global__ __launch_bounds__(kThreads, 4) void rotate_kernel(const uint64_t* turns_per_position, const Rotation<T> p) {
  // The gradient has three loads under way for one head already, and more would cost it a block's worth of registers.
  constexpr int kHeads = kGradient ? 1 : kInFlight;
  const int32_t position = p.positions[blockIdx.x];
  const int64_t row = int64_t{blockIdx.x} * p.heads * p.neurons;
  int fired = 0;
  for (int neuron = threadIdx.x * N; neuron < p.neurons; neuron += blockDim.x * N) {
    const Rotator<N> rotator(turns_per_position + neuron / 2, position, kGradient ? -1 : 1);
    for (int first = 0; first < p.heads; first += kHeads) {
      const auto at = [&](int h) { return row + int64_t{first + h} * p.neurons + neuron; };
      Vector<T, N> u[kHeads], dkeys[kHeads], so_far[kHeads];
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        if (first + h == p.heads) break;
        u[h] = fetch<N>(p.u + at(h));
        if (kGradient) dkeys[h] = fetch<N>(p.dkeys + at(h));
        if (kGradient && p.accumulate) so_far[h] = fetch<N>(p.result + at(h));
      }
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        if (first + h == p.heads) break;
        Floats<N> x = cast<float>(u[h]);
        if constexpr (kGradient) {
          const Floats<N> rotated = rotator(cast<float>(dkeys[h]));
#pragma unroll
          for (int i = 0; i < N; ++i) x[i] = x[i] > 0 && position >= 0 ? rotated[i] : 0;
          if (p.accumulate) x += cast<float>(so_far[h]);
        } else {
#pragma unroll
          for (int i = 0; i < N; ++i) {
            fired += x[i] > 0;
            x[i] = position >= 0 ? relu(x[i]) : 0;
          }
          x = rotator(x);
        }
        store(p.result + at(h), x);
      }
    }
  }
  if (kGradient || p.fired == nullptr) return;
  fired = block_sum(fired);
  if (threadIdx.x == 0) p.fired[blockIdx.x] = static_cast<float>(fired) / static_cast<float>(p.heads * p.neurons);
}

/// A block for each row, with no more warps than a stretch of `elements` keeps busy.
Geometry block_per_row(const Operand& x, int64_t elements) {
  const int64_t threads = round_up(ceil_div(elements, vector_length(elements)), kWarp);
  return {static_cast<unsigned>(x.rows()), static_cast<unsigned>(std::min<int64_t>(threads, kThreads))};
}

template <bool kGradient>
Launch rotate(const Context& context, const op::ReluRotate& rotation, const Instruction& call) {
  const Operand& u = call.inputs[kGradient ? 1 : 0];
  const auto neurons = static_cast<int>(u.columns() / rotation.heads);
  return with_vectors(u.dtype, neurons, [&]<typename T, int N>() {
    const Rotation<T> arguments{pointer<T>(u),
                                pointer<T>(call.inputs[0]),
                                pointer<int32_t>(call.inputs.back()),
                                pointer<T>(call.outputs[0]),
                                kGradient ? nullptr : pointer<float>(call.outputs[op::ReluRotate::kFired]),
                                rotation.heads,
                                neurons,
                                call.outputs[0].accumulate};
    return with_table(context, rotate_kernel<T, std::max(N, 2), kGradient>, block_per_row(u, neurons),
                      turns_per_position(neurons / 2, rotation.base), arguments);
  });
}

/// Calls visit(column, one vector of each source) over this block's row, with some loads ahead of their use.
template <int N, typename T, int kSources, typename Visitor>
__device__ void for_each_vector(const T* const (&sources)[kSources], int columns, Visitor visit) {
  const int64_t row = int64_t{blockIdx.x} * columns;
  const int stride = static_cast<int>(blockDim.x) * N;
  for (int first = threadIdx.x * N; first < columns; first += kInFlight * stride) {
    Vector<T, N> fetched[kInFlight][kSources];
#pragma unroll
    for (int v = 0; v < kInFlight; ++v) {
#pragma unroll
      for (int s = 0; s < kSources; ++s) {
        if (first + v * stride < columns) fetched[v][s] = fetch<N>(sources[s] + row + first + v * stride);
      }
    }
#pragma unroll
    for (int v = 0; v < kInFlight; ++v) {
      if (first + v * stride < columns) visit(row, first + v * stride, fetched[v]);
    }
  }
}

template <typename T, int N>
__global__ __launch_bounds__(kThreads) void gate_kernel(const T* v, const T* u, T* y, Mask mask, int columns) {
  const DropoutRow kept = mask.site.active() ? mask.site.row(*mask.key, blockIdx.x) : DropoutRow{};
  const float scale = mask.site.scale();
  for_each_vector<N, T>({v, u}, columns, [&](int64_t row, int column, const Vector<T, N>(&fetched)[2]) {
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = relu(fetched[0][i]) * relu(fetched[1][i]);
    if (mask.site.active()) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        values[i] *= keeps_in_pair(kept, column / N * N + i) ? scale : 0;  // so the compiler sees the pairs
    }
    store(y + row + column, values);
  });
}

template <typename T, int N>
__global__ __launch_bounds__(kThreads) void gate_grad_kernel(const T* dy, const T* u, const T* y, T* du, T* dv,
                                                             float dropout_scale, int columns) {
  for_each_vector<N, T>({dy, u, y}, columns, [&](int64_t row, int column, const Vector<T, N>(&fetched)[3]) {
    Floats<N> u_gradient, v_gradient;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float gradient = fetched[0][i];
      const float input = fetched[1][i];
      const float output = fetched[2][i];
      u_gradient[i] = output > 0 ? gradient * __fdividef(output, input) : 0;
      v_gradient[i] = output > 0 ? gradient * input * dropout_scale : 0;
    }
    store(du + row + column, u_gradient);
    store(dv + row + column, v_gradient);
  });
}

}  // namespace

Launch compile(Context& context, const op::ReluRotate& rotation, const Instruction& call) {
  return rotate<false>(context, rotation, call);
}

Launch compile(Context& context, const op::ReluRotateGrad& grad, const Instruction& call) {
  return rotate<true>(context, grad.rotation, call);
}

Launch compile(Context&, const op::ReluGate& gate, const Instruction& call) {
  using Op = op::ReluGate;
  const Operand& y = call.outputs[0];
  return with_vectors(y.dtype, y.columns(), [&]<typename T, int N>() {
    return launcher(gate_kernel<T, N>, block_per_row(y, y.columns()), pointer<T>(call.inputs[Op::kV]),
                    pointer<T>(call.inputs[Op::kU]), pointer<T>(y),
                    Mask{gate.dropout, pointer<DropoutKey>(call.inputs[Op::kKey])}, static_cast<int>(y.columns()));
  });
}

Launch compile(Context&, const op::ReluGateGrad& grad, const Instruction& call) {
  using Op = op::ReluGateGrad;
  const Operand& y = call.inputs[Op::kY];
  return with_vectors(y.dtype, y.columns(), [&]<typename T, int N>() {
    return launcher(gate_grad_kernel<T, N>, block_per_row(y, y.columns()), pointer<T>(call.inputs[Op::kDy]),
                    pointer<T>(call.inputs[Op::kU]), pointer<T>(y), pointer<T>(call.outputs[Op::kDu]),
                    pointer<T>(call.outputs[Op::kDv]), grad.dropout_scale, static_cast<int>(y.columns()));
  });
}

}  // namespace whelp::cuda
