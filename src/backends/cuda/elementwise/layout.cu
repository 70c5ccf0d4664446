#include "backends/cuda/runtime/vectors.cuh"

// Bound by memory. Rearranging writes in order and reads wherever it must, which suits tensors that fit the cache.

namespace whelp::cuda {
namespace {

template <typename To, typename From, int N>
__global__ void cast_kernel(const From* x, To* y, int64_t count) {
  const int64_t at = thread_in_grid() * N;
  if (at < count) store(y + at, load<N>(x + at));
}

template <typename Element>
__global__ void rearrange_kernel(const Element* x, Element* y, const op::Rearrange rearrange, int64_t count) {
  const int64_t at = thread_in_grid();
  if (at >= count) return;
  int64_t rest = at;
  int64_t source = 0;
  bool is_taken = true;
#pragma unroll
  for (int axis = 3; axis >= 0; --axis) {
    const auto [size, stride, taken] = rearrange.axes[axis];
    if (size == 1) continue;
    source += rest % size * stride;
    is_taken &= rest % size < taken;
    rest /= size;
  }
  y[at] = is_taken ? x[source] : 0;
}

template <typename Element>
Launch rearrange_as(const op::Rearrange& rearrange, const Operand& x, const Operand& y) {
  return launcher(rearrange_kernel<Element>, threads_for(y.elements()), pointer<Element>(x), pointer<Element>(y),
                  rearrange, y.elements());
}

}  // namespace

Launch compile(Context&, const op::Zeros&, const Instruction& call) {
  return [target = pointer(call.outputs[0]), bytes = call.outputs[0].bytes()](cudaStream_t stream) {
    check(cudaMemsetAsync(target, 0, bytes, stream), "clearing a tensor");
  };
}

Launch compile(Context&, const op::Cast&, const Instruction& call) {
  const Operand& x = call.inputs[0];
  const Operand& y = call.outputs[0];
  return with_vectors(x.dtype, x.elements(), [&]<typename From, int N>() {
    return with_type(y.dtype, [&]<typename To>() {
      return launcher(cast_kernel<To, From, N>, threads_for(x.elements() / N), pointer<From>(x), pointer<To>(y),
                      x.elements());
    });
  });
}

Launch compile(Context&, const op::Rearrange& rearrange, const Instruction& call) {
  const Operand& x = call.inputs[0];
  switch (size_of(x.dtype)) {
    case 1: return rearrange_as<uint8_t>(rearrange, x, call.outputs[0]);
    case 2: return rearrange_as<uint16_t>(rearrange, x, call.outputs[0]);
    case 4: return rearrange_as<uint32_t>(rearrange, x, call.outputs[0]);
    default: return rearrange_as<uint64_t>(rearrange, x, call.outputs[0]);
  }
}

}  // namespace whelp::cuda
