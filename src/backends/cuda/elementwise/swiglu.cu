#include "backends/cuda/elementwise/swiglu.cuh"

// Bound by memory. The gate and up are the halves of one tensor's rows.

namespace whelp::cuda {
namespace {

template <typename T>
struct GateAndUp {
  explicit GateAndUp(const Operand& both) : gate(pointer<T>(both)), up(gate + both.columns() / 2), half(up - gate) {}

  /// Where the gate and up have what goes with this element of the result.
  [[nodiscard]] __device__ int64_t place(int64_t at) const { return at + at / half * half; }

  T* gate;
  T* up;
  int64_t half;
};

template <typename T, int N, bool kGelu>
__global__ void forward_kernel(const GateAndUp<T> x, T* y, int64_t count) {
  const int64_t at = thread_in_grid() * N;
  if (at >= count) return;
  const int64_t place = x.place(at);
  Floats<N> values = load<N>(x.gate + place);
  const Floats<N> up = load<N>(x.up + place);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = Glu<kGelu>::value(values[i], up[i]);
  store(y + at, values);
}

template <typename T, int N, bool kGelu>
__global__ void backward_kernel(const T* dy, const GateAndUp<T> x, const GateAndUp<T> dx, int64_t count) {
  const int64_t at = thread_in_grid() * N;
  if (at >= count) return;
  const int64_t place = x.place(at);
  const Floats<N> gradient = load<N>(dy + at);
  Floats<N> first = load<N>(x.gate + place);
  Floats<N> second = load<N>(x.up + place);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const auto [dgate, dup] = Glu<kGelu>::gradients(gradient[i], first[i], second[i]);
    first[i] = dgate;
    second[i] = dup;
  }
  store(dx.gate + place, first);
  store(dx.up + place, second);
}

}  // namespace

Launch compile(Context&, const op::SwiGlu& glu, const Instruction& call) {
  const Operand& y = call.outputs[0];
  return with_vectors(y.dtype, y.columns(), [&]<typename T, int N>() {
    return launcher(glu.gelu ? forward_kernel<T, N, true> : forward_kernel<T, N, false>, threads_for(y.elements() / N),
                    GateAndUp<T>(call.inputs[0]), pointer<T>(y), y.elements());
  });
}

Launch compile(Context&, const op::SwiGluGrad& grad, const Instruction& call) {
  using Op = op::SwiGluGrad;
  const Operand& dy = call.inputs[Op::kDy];
  return with_vectors(dy.dtype, dy.columns(), [&]<typename T, int N>() {
    return launcher(grad.glu.gelu ? backward_kernel<T, N, true> : backward_kernel<T, N, false>,
                    threads_for(dy.elements() / N), pointer<T>(dy), GateAndUp<T>(call.inputs[Op::kGateUp]),
                    GateAndUp<T>(call.outputs[0]), dy.elements());
  });
}

}  // namespace whelp::cuda
