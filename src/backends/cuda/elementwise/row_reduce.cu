#include "backends/cuda/runtime/vectors.cuh"

namespace whelp::cuda {
namespace {

/// A warp for each row. Bound by memory where there are rows enough to fill the chip.
template <typename T, int N>
__global__ void row_reduce_kernel(const T* x, float* results, int64_t rows, int64_t columns, bool is_max) {
  const int64_t row = thread_in_grid() / kWarp;
  if (row >= rows) return;
  const int lane = static_cast<int>(threadIdx.x) % kWarp;
  float sum = 0;
  float top = -INFINITY;
  for (int64_t column = int64_t{lane} * N; column < columns; column += int64_t{kWarp} * N) {
    const Floats<N> values = load<N>(x + row * columns + column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sum += values[i];
      top = fmaxf(top, values[i]);
    }
  }
  const float result = is_max ? lanes_max(top) : lanes_sum(sum);
  if (lane == 0) results[row] = result;
}

}  // namespace

Launch compile(Context&, const op::RowReduce& reduce, const Instruction& call) {
  const Operand& x = call.inputs[0];
  return with_vectors(x.dtype, x.columns(), [&]<typename T, int N>() {
    return launcher(row_reduce_kernel<T, N>, threads_for(x.rows() * kWarp), pointer<T>(x),
                    pointer<float>(call.outputs[0]), x.rows(), x.columns(), reduce.is_max);
  });
}

}  // namespace whelp::cuda
