#include "backends/cuda/elementwise/swiglu.cuh"
#include "backends/cuda/experts/problem.h"
#include "backends/cuda/runtime/overlap.cuh"

// The passes over tensors with a row for each slot. All are bound by memory.

namespace whelp::cuda {
namespace {

template <typename T>
struct Activation {
  Activation(const Instruction& call, int64_t y_columns)
      : routes(call),
        gate_up(pointer<T>(call.inputs[op::ExpertSwiGlu::kGateUp])),
        weights(pointer<float>(call.inputs[op::ExpertSwiGlu::kWeights])),
        result(pointer<T>(call.outputs[0])),
        n(static_cast<int>(y_columns)) {}

  Routes routes;
  const T* gate_up;
  const float* weights;
  T* result;
  int n;
};

template <typename T, int N>
__global__ void swiglu_kernel(const Activation<T> p) {
  await_earlier_kernels();
  const int64_t at = thread_in_grid() * N;
  const int64_t slot = at / p.n;
  if (slot >= p.routes.slot_count) return;
  const float weight = p.weights[p.routes.choices[slot]];
  Floats<N> values = load<N>(p.gate_up + at + slot * p.n);
  const Floats<N> up = load<N>(p.gate_up + at + (slot + 1) * p.n);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = weight * silu_gate(values[i], up[i]);
  store(p.result + at, values);
}

/// A warp for each slot.
template <typename T, int N>
__global__ void swiglu_grad_kernel(const Activation<T> p, const T* dy, float* dweights) {
  const int64_t slot = thread_in_grid() / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (slot >= p.routes.slot_count) return;
  const int choice = p.routes.choices[slot];
  const float weight = p.weights[choice];
  float dweight = 0;
  for (int column = lane * N; column < p.n; column += kWarp * N) {
    const int64_t at = 2 * slot * p.n + column;
    const Floats<N> gradient = load<N>(dy + slot * p.n + column);
    Floats<N> first = load<N>(p.gate_up + at);
    Floats<N> second = load<N>(p.gate_up + at + p.n);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto [dgate, dup] = silu_gate_gradients(gradient[i], first[i], second[i]);
      dweight += dup * second[i];
      first[i] = weight * dgate;
      second[i] = weight * dup;
    }
    store(p.result + at, first);
    store(p.result + at + p.n, second);
  }
  dweight = lanes_sum(dweight);
  if (lane == 0) dweights[choice] = dweight;
}

template <typename T>
struct SlotSums {
  Routes routes;
  const T* rows;
  T* y;
  int64_t elements;
  int columns;
  bool accumulate;
};

template <typename T, int N>
__global__ void slot_sum_kernel(const SlotSums<T> p) {
  await_earlier_kernels();
  const int64_t at = thread_in_grid() * N;
  if (at >= p.elements) return;
  const int32_t* const slots = p.routes.slots + at / p.columns * p.routes.top_k;
  const T* const column = p.rows + at % p.columns;
  Floats<N> sum = p.accumulate ? load<N>(p.y + at) : filled<N>(0);
#pragma unroll 4
  for (int j = 0; j < p.routes.top_k; ++j) sum += load<N>(column + int64_t{slots[j]} * p.columns);
  store(p.y + at, sum);
}

__global__ void choice_sum_kernel(const Routes routes, const float* partial_sums, int parts, float* sums) {
  const int64_t slot = thread_in_grid();
  if (slot >= routes.slot_count) return;
  float sum = 0;
  for (int64_t part = 0; part < parts; ++part) sum += partial_sums[part * routes.slot_count + slot];
  sums[routes.choices[slot]] = sum;
}

template <typename T, int N>
__global__ void scale_kernel(const T* x, float factor, T* scaled, int64_t count) {
  const int64_t at = thread_in_grid() * N;
  if (at >= count) return;
  Floats<N> values = load<N>(x + at);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= factor;
  store(scaled + at, values);
}

}  // namespace

Launch compile(Context& context, const op::ExpertSwiGlu&, const Instruction& call) {
  const Operand& y = call.outputs[0];
  return with_vectors(y.dtype, y.columns(), [&]<typename T, int N>() {
    return overlapping_launcher(context, swiglu_kernel<T, N>, threads_for(y.elements() / N),
                                Activation<T>(call, y.columns()));
  });
}

Launch compile(Context&, const op::ExpertSwiGluGrad&, const Instruction& call) {
  using Op = op::ExpertSwiGluGrad;
  const Operand& dy = call.inputs[Op::kDy];
  return with_vectors(dy.dtype, dy.columns(), [&]<typename T, int N>() {
    return launcher(swiglu_grad_kernel<T, N>, threads_for(dy.rows() * kWarp), Activation<T>(call, dy.columns()),
                    pointer<T>(dy), pointer<float>(call.outputs[Op::kDweights]));
  });
}

Launch sum_over_slots(const Context& context, const Routes& routes, const void* rows, const Operand& y) {
  return with_vectors(y.dtype, y.columns(), [&]<typename T, int N>() {
    return overlapping_launcher(context, slot_sum_kernel<T, N>, threads_for(y.elements() / N),
                                SlotSums<T>{routes, static_cast<const T*>(rows), pointer<T>(y), y.elements(),
                                            static_cast<int>(y.columns()), y.accumulate});
  });
}

Launch sum_for_choices(const Routes& routes, const float* partial_sums, int parts, const Operand& sums) {
  return launcher(choice_sum_kernel, threads_for(routes.slot_count), routes, partial_sums, parts, pointer<float>(sums));
}

Launch scale_into(const Operand& x, float factor, void* scaled) {
  return with_type(x.dtype, [&]<typename T>() {
    return launcher(scale_kernel<T, 8>, threads_for(x.elements() / 8), pointer<T>(x), factor, static_cast<T*>(scaled),
                    x.elements());
  });
}

}  // namespace whelp::cuda
