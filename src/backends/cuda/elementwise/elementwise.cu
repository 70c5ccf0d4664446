#include "backends/cuda/elementwise/elementwise.h"
#include "backends/cuda/elementwise/gelu.cuh"
#include "backends/cuda/runtime/vectors.cuh"

// All bound by memory: each element is read once and written once.

namespace whelp::cuda {
namespace {

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Gelu {
  using IsUnary = void;
  __device__ float operator()(float x, float) const { return gelu(x); }
};
struct GeluGrad {
  __device__ float operator()(float dy, float x) const { return dy * gelu_slope(x); }
};

template <typename Function>
concept Unary = requires { typename Function::IsUnary; };

template <typename T, int N, typename Function>
__global__ void map_kernel(const T* a, const T* b, T* result, int64_t count, Function function) {
  const int64_t at = thread_in_grid() * N;
  if (at >= count) return;
  Floats<N> values = load<N>(a + at);
  const Floats<N> others = Unary<Function> ? values : load<N>(b + at);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = function(values[i], others[i]);
  store(result + at, values);
}

template <typename Function>
Launch map(const Operand& a, const Operand& b, const Operand& result) {
  const int64_t count = a.elements();
  return with_vectors(a.dtype, count, [&]<typename T, int N>() {
    return launcher(map_kernel<T, N, Function>, threads_for(count / N), pointer<T>(a), pointer<T>(b),
                    pointer<T>(result), count, Function{});
  });
}

template <typename T, int N>
__global__ void dropout_kernel(const T* x, T* y, Mask mask, int64_t count, int64_t columns) {
  const int64_t at = thread_in_grid() * N;
  if (at < count) store(y + at, mask.apply(load<N>(x + at), at / columns, static_cast<int>(at % columns)));
}

template <typename T>
__global__ void noise_kernel(T* target, int64_t count) {
  const int64_t at = thread_in_grid();
  if (at < count) target[at] = static_cast<float>(static_cast<int32_t>(scramble(at, 1, 2))) * 0x1p-31F;
}

/// The bit that stays 0 is in the exponent of both formats, so every code is finite.
__global__ void noise_codes_kernel(uint8_t* target, int64_t count) {
  const int64_t at = thread_in_grid();
  if (at < count) target[at] = scramble(at, 1, 2) & 0xdfU;
}

}  // namespace

Launch apply_gelu(const Operand& x, const Operand& y) { return map<Gelu>(x, x, y); }

Launch apply_gelu_grad(const Operand& dy, const Operand& x, const Operand& dx) { return map<GeluGrad>(dy, x, dx); }

Launch fill_with_noise(const Operand& target) {
  if (is_fp8(target.dtype)) {
    return launcher(noise_codes_kernel, threads_for(target.elements()), pointer<uint8_t>(target), target.elements());
  }
  return with_type(target.dtype, [&]<typename T>() {
    return launcher(noise_kernel<T>, threads_for(target.elements()), pointer<T>(target), target.elements());
  });
}

Launch compile(Context&, const op::Add&, const Instruction& call) {
  return map<Sum>(call.inputs[0], call.inputs[1], call.outputs[0]);
}

Launch compile(Context&, const op::Gelu&, const Instruction& call) {
  return apply_gelu(call.inputs[0], call.outputs[0]);
}

Launch compile(Context&, const op::GeluGrad&, const Instruction& call) {
  return apply_gelu_grad(call.inputs[0], call.inputs[1], call.outputs[0]);
}

Launch compile(Context&, const op::Dropout& dropout, const Instruction& call) {
  const Operand& x = call.inputs[0];
  return with_vectors(x.dtype, x.columns(), [&]<typename T, int N>() {
    return launcher(dropout_kernel<T, N>, threads_for(x.elements() / N), pointer<T>(x), pointer<T>(call.outputs[0]),
                    Mask{dropout.site, pointer<DropoutKey>(call.inputs[1])}, x.elements(), x.columns());
  });
}

}  // namespace whelp::cuda
