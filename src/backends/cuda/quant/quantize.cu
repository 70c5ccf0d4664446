#include <algorithm>

#include "backends/cuda/quant/codes.cuh"

// All bound by memory.

namespace whelp::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWeightParts = 256;

/// A warp for a short row. A long one gets the largest block, so that few rows are under way at once and each is still
/// in the cache when it is read again.
Geometry row_geometry(const Operand& x) {
  const dim3 threads = x.columns() > 16384  ? dim3(1024)
                       : x.columns() > 1024 ? dim3(kThreads)
                                            : dim3(kWarp, kThreads / kWarp);
  return {static_cast<unsigned>(ceil_div(x.rows(), threads.y)), threads};
}

__device__ int64_t own_row() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

/// Over the threads along x: a warp, or a whole block.
__device__ float row_magnitude(float value) {
  __shared__ float of_warps[kWarp];
  value = lanes_magnitude(value);
  if (blockDim.x == kWarp) return value;
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return lanes_magnitude(threadIdx.x % kWarp < blockDim.x / kWarp ? of_warps[threadIdx.x % kWarp] : 0);
}

struct Rows {
  int64_t count;
  int columns;
  /// Of a row of codes.
  int length;
};

Rows rows_of(const Operand& floats, const Operand& codes) {
  return {floats.rows(), static_cast<int>(floats.columns()), static_cast<int>(codes.columns())};
}

template <typename T, int N>
__global__ __launch_bounds__(1024) void quantize_kernel(const T* __restrict__ x, RowScales given,
                                                        int8_t* __restrict__ codes, float* scales, CodeRange range,
                                                        Rows rows) {
  const int64_t row = own_row();
  if (row >= rows.count) return;
  x += row * rows.columns;
  codes += row * rows.length;
  float scale = given[row];
  if (scales != nullptr) {
    float largest = 0;
#pragma unroll 4
    for (int column = threadIdx.x * N; column < rows.columns; column += blockDim.x * N) {
      largest = larger_magnitude(largest, fetch<N>(x + column));
    }
    scale = range.scale_for(row_magnitude(largest));
    if (threadIdx.x == 0) scales[row] = scale;
  }
  const Coder coder(scale, range);
#pragma unroll 2
  for (int column = threadIdx.x * N; column < rows.length; column += blockDim.x * N) {
    Vector<int8_t, N> own{};
    if (column < rows.columns) {
      const Floats<N> values = load<N>(x + column);
#pragma unroll
      for (int i = 0; i < N; ++i) own[i] = static_cast<int8_t>(coder(values[i]) - range.offset());
    }
    copy_words<int8_t, N>(codes + column, &own);
  }
}

template <typename T, int N>
__global__ __launch_bounds__(1024) void dequantize_kernel(const int8_t* __restrict__ codes, RowScales scales,
                                                          T* __restrict__ x, int offset, Rows rows) {
  const int64_t row = own_row();
  if (row >= rows.count) return;
  const float scale = scales[row];
#pragma unroll 4
  for (int column = threadIdx.x * N; column < rows.columns; column += blockDim.x * N) {
    const Vector<int8_t, N> own = fetch<N>(codes + row * rows.length + column);
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = static_cast<float>(own[i] + offset) * scale;
    store(x + row * rows.columns + column, values);
  }
}

/// Each block finds the sum and the largest of some magnitudes of one matrix.
__global__ void magnitudes_kernel(const float* weights, int64_t size, double2* parts) {
  weights += blockIdx.x * size;
  double sum = 0;
  float largest = 0;
#pragma unroll 8
  for (int64_t i = blockIdx.y * kThreads + threadIdx.x; i < size; i += kWeightParts * kThreads) {
    sum += fabsf(weights[i]);
    largest = larger_magnitude(largest, weights[i]);
  }
  sum = block_sum(sum);
  largest = row_magnitude(largest);
  if (threadIdx.x == 0) parts[blockIdx.x * kWeightParts + blockIdx.y] = {sum, largest};
}

__global__ void weight_scale_kernel(const double2* parts, int64_t size, WeightFormat format, float* scales) {
  const double2 part = parts[blockIdx.x * kWeightParts + threadIdx.x];
  const double mean = block_sum(part.x) / static_cast<double>(size);
  const float largest = row_magnitude(static_cast<float>(part.y));
  if (threadIdx.x == 0) scales[blockIdx.x] = weight_scale(format, largest, static_cast<float>(mean));
}

__global__ __launch_bounds__(1024) void weight_codes_kernel(const float* __restrict__ weights, RowScales scales,
                                                            WeightFormat format, int8_t* __restrict__ codes,
                                                            Rows rows) {
  const int64_t row = own_row();
  if (row >= rows.count) return;
  const Coder coder(scales[row], range_of(format));
#pragma unroll 4
  for (int column = threadIdx.x; column < rows.length; column += blockDim.x) {
    int code = 0;
    if (column < rows.columns) {
      const float weight = weights[row * rows.columns + column];
      code = format != WeightFormat::binary ? coder(weight) : weight < 0 ? -1 : 1;
    }
    codes[row * rows.length + column] = static_cast<int8_t>(code);
  }
}

__global__ __launch_bounds__(1024) void unpack_codes_kernel(const uint8_t* packed, int bits, int8_t* codes, Rows rows) {
  const int64_t row = own_row();
  if (row >= rows.count) return;
  packed += row * packed_row_bytes(rows.columns, bits);
  for (int column = threadIdx.x; column < rows.length; column += blockDim.x) {
    codes[row * rows.length + column] =
        static_cast<int8_t>(column < rows.columns ? packed_code(packed, column, bits) : 0);
  }
}

}  // namespace

Launch compile(Context&, const op::Quantize& quantize, const Instruction& call) {
  using Op = op::Quantize;
  const Operand& x = call.inputs[Op::kX];
  const Operand& codes = call.outputs[Op::kCodes];
  return with_vectors(x.dtype, x.columns(), [&]<typename T, int N>() {
    return launcher(quantize_kernel<T, N>, row_geometry(x), pointer<T>(x),
                    RowScales(call.inputs[Op::kGivenScales], x.rows()), pointer<int8_t>(codes),
                    pointer<float>(call.outputs[Op::kScales]), quantize.range, rows_of(x, codes));
  });
}

Launch compile(Context&, const op::Dequantize& dequantize, const Instruction& call) {
  const Operand& x = call.outputs[0];
  return with_vectors(x.dtype, x.columns(), [&]<typename T, int N>() {
    return launcher(dequantize_kernel<T, N>, row_geometry(x), pointer<int8_t>(call.inputs[0]),
                    RowScales(call.inputs[1], x.rows()), pointer<T>(x), dequantize.offset, rows_of(x, call.inputs[0]));
  });
}

int64_t scratch_bytes(Context&, const op::QuantizeWeights&, const Instruction& call) {
  return call.outputs[op::QuantizeWeights::kScales].elements() * kWeightParts * int64_t{sizeof(double2)};
}

Launch compile(Context&, const op::QuantizeWeights& quantize, const Instruction& call) {
  const Operand& weights = call.inputs[0];
  const Operand& codes = call.outputs[op::QuantizeWeights::kCodes];
  const Operand& scales = call.outputs[op::QuantizeWeights::kScales];
  if (weights.dtype != DType::f32) throw Error("device cuda quantizes only weights in f32");
  const auto matrices = static_cast<unsigned>(scales.elements());
  const int64_t size = weights.elements() / matrices;
  auto* parts = pointer<double2>(call.scratch);
  return in_order(
      {launcher(magnitudes_kernel, {dim3(matrices, kWeightParts), kThreads}, pointer<float>(weights), size, parts),
       launcher(weight_scale_kernel, {matrices, kWeightParts}, parts, size, quantize.format, pointer<float>(scales)),
       launcher(weight_codes_kernel, row_geometry(weights), pointer<float>(weights), RowScales(scales, weights.rows()),
                quantize.format, pointer<int8_t>(codes), rows_of(weights, codes))});
}

Launch compile(Context&, const op::UnpackCodes& unpack, const Instruction& call) {
  const Operand& codes = call.outputs[0];
  return launcher(unpack_codes_kernel, row_geometry(codes), pointer<uint8_t>(call.inputs[0]), unpack.bits,
                  pointer<int8_t>(codes),
                  Rows{codes.rows(), static_cast<int>(unpack.columns), static_cast<int>(codes.columns())});
}

}  // namespace whelp::cuda
