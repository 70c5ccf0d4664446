#include <algorithm>

#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/elementwise/gelu.cuh"
#include "backends/cuda/runtime/vectors.cuh"

namespace whelp::cuda {
namespace {

/// A block is kSide vectors wide, which divides the usual widths, and kSide rows high.
constexpr int kSide = 16;
constexpr int kRowsInFlight = 4;

int column_tiles(const Operand& x) {
  return static_cast<int>(ceil_div(x.columns(), kSide * vector_length(x.columns())));
}

/// As many as make one wave of four blocks on each multiprocessor.
int row_groups(const Context& context, const Operand& x) {
  return static_cast<int>(
      std::clamp<int64_t>(4 * context.multiprocessors / column_tiles(x), 1, ceil_div(x.rows(), kSide)));
}

/// Bound by memory. With kGeluGrad it first multiplies `values`, in place, by GELU's slope at `x`.
template <typename T, int N, bool kGeluGrad>
__global__ __launch_bounds__(kSide* kSide, 4) void partial_sums_kernel(T* values, const T* x, float* partial_sums,
                                                                       int64_t rows, int64_t columns) {
  const int64_t column = (int64_t{blockIdx.x} * kSide + threadIdx.x) * N;
  const int64_t stride = int64_t{gridDim.y} * kSide;
  Floats<N> sum = filled<N>(0);
  for (int64_t row = blockIdx.y * kSide + threadIdx.y; row < rows && column < columns; row += kRowsInFlight * stride) {
    Vector<T, N> fetched[kRowsInFlight];
    Vector<T, N> inputs[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (row + r * stride >= rows) break;
      fetched[r] = fetch<N>(values + (row + r * stride) * columns + column);
      if constexpr (kGeluGrad) inputs[r] = fetch<N>(x + (row + r * stride) * columns + column);
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (row + r * stride >= rows) break;
      Floats<N> term = cast<float>(fetched[r]);
      if constexpr (kGeluGrad) {
#pragma unroll
        for (int i = 0; i < N; ++i) term[i] *= gelu_slope(inputs[r][i]);
        store(values + (row + r * stride) * columns + column, term);
      }
      sum += term;
    }
  }

  __shared__ Floats<N> of_rows[kSide][kSide];
  of_rows[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= columns) return;
  for (int r = 1; r < kSide; ++r) sum += of_rows[r][threadIdx.x];
  store(partial_sums + blockIdx.y * columns + column, sum);
}

struct Totals {
  float* targets[3];
  bool accumulate[3];
};

/// Bound by latency, so a warp's worth of threads shares each column.
__global__ void finish_kernel(const float* partial_sums, int groups, int64_t columns,
                              const __grid_constant__ Totals totals) {
  float* target = totals.targets[blockIdx.y];
  if (target == nullptr) return;
  const int64_t first_column = int64_t{blockIdx.x} * kWarp;
  float sum = 0;
  if (first_column + threadIdx.x < columns) {
    const float* own = partial_sums + int64_t{blockIdx.y} * groups * columns + first_column + threadIdx.x;
#pragma unroll 4
    for (int group = threadIdx.y; group < groups; group += kWarp) sum += own[group * columns];
  }
  __shared__ float transposed[kWarp][kWarp + 1];
  transposed[threadIdx.x][threadIdx.y] = sum;
  __syncthreads();
  sum = lanes_sum(transposed[threadIdx.y][threadIdx.x]);
  const int64_t column = first_column + threadIdx.y;
  if (threadIdx.x == 0 && column < columns) target[column] = totals.accumulate[blockIdx.y] ? target[column] + sum : sum;
}

template <bool kGeluGrad>
Launch two_passes(const Context& context, const Operand& values, const Operand& x, const Operand& sums,
                  Address scratch) {
  const int groups = row_groups(context, values);
  const Geometry geometry{dim3(column_tiles(values), groups), dim3(kSide, kSide)};
  return in_order({with_vectors(values.dtype, values.columns(),
                                [&]<typename T, int N>() {
                                  return launcher(partial_sums_kernel<T, N, kGeluGrad>, geometry, pointer<T>(values),
                                                  pointer<T>(x), pointer<float>(scratch), values.rows(),
                                                  values.columns());
                                }),
                   finish_column_sums(pointer<float>(scratch), groups, values.columns(), {&sums, 1})});
}

}  // namespace

int64_t column_sums_scratch_bytes(const Context& context, const Operand& x) {
  return row_groups(context, x) * x.columns() * size_of(DType::f32);
}

Launch sum_columns(const Context& context, const Operand& x, const Operand& sums, Address scratch) {
  return two_passes<false>(context, x, {}, sums, scratch);
}

Launch sum_columns_of_gelu_grad(const Context& context, const Operand& dy, const Operand& x, const Operand& sums,
                                Address scratch) {
  return two_passes<true>(context, dy, x, sums, scratch);
}

Launch finish_column_sums(const float* partial_sums, int groups, int64_t columns, std::span<const Operand> outputs) {
  Totals totals{};
  for (size_t i = 0; i < outputs.size(); ++i) {
    totals.targets[i] = pointer<float>(outputs[i]);
    totals.accumulate[i] = outputs[i].accumulate;
  }
  const Geometry geometry{dim3(ceil_div(columns, kWarp), outputs.size()), dim3(kWarp, kWarp)};
  return launcher(finish_kernel, geometry, partial_sums, groups, columns, totals);
}

int64_t scratch_bytes(Context& context, const op::SumRows&, const Instruction& call) {
  return column_sums_scratch_bytes(context, call.inputs[0]);
}

Launch compile(Context& context, const op::SumRows&, const Instruction& call) {
  return sum_columns(context, call.inputs[0], call.outputs[0], call.scratch);
}

}  // namespace whelp::cuda
