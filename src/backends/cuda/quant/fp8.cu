#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/elementwise/gelu.cuh"
#include "backends/cuda/quant/fp8.cuh"
#include "backends/cuda/runtime/spans.cuh"

// Casts are bound by memory. A thread takes a patch of 8 x 8 and transposes it in registers; the patches of a block
// then trade places in shared memory, so that both layouts are written in runs of 128 bytes.

namespace whelp::cuda {
namespace {

using Function = op::MapToFp8::Function;

constexpr int kPatch = 8;
constexpr int kSide = 16;
constexpr int kTile = kPatch * kSide;

struct Tiling {
  explicit Tiling(const Operand& x) : rows(x.rows()), columns(x.columns()) {
    if (columns % kPatch != 0) throw Error("device cuda has no fp8 for rows of " + std::to_string(columns));
  }
  [[nodiscard]] __host__ __device__ int64_t across() const { return (columns + kTile - 1) / kTile; }
  [[nodiscard]] int64_t down() const { return ceil_div(rows, kTile); }
  [[nodiscard]] Geometry geometry() const { return {static_cast<unsigned>(across() * down()), dim3(kSide, kSide)}; }

  [[nodiscard]] __device__ int64_t first_row() const {
    return blockIdx.x / static_cast<unsigned>(across()) * int64_t{kTile};
  }
  [[nodiscard]] __device__ int64_t first_column() const { return blockIdx.x % static_cast<unsigned>(across()) * kTile; }

  int64_t rows, columns;
};

/// Of 4 x 4 bytes.
__device__ Vector<uint32_t, 4> transposed(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140);
  const uint32_t ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140);
  const uint32_t cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

/// Each thread gives its patch, with zeros past the last row.
__device__ void store_transposed(const uint2 (&patch)[kPatch], const Tiling& tiling, uint8_t* target) {
  // A column's patches are permuted by its place, which keeps a half warp off the same bank.
  __shared__ uint2 tile[kTile][kSide];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto word = [&](int row) { return half == 0 ? patch[row].x : patch[row].y; };
    const Vector<uint32_t, 4> upper = transposed(word(0), word(1), word(2), word(3));
    const Vector<uint32_t, 4> lower = transposed(word(4), word(5), word(6), word(7));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      tile[threadIdx.x * kPatch + 4 * half + i][threadIdx.y ^ threadIdx.x] = {upper[i], lower[i]};
  }
  __syncthreads();
  const int64_t length = (tiling.rows + op::kFp8Alignment - 1) / op::kFp8Alignment * op::kFp8Alignment;
  const int64_t row = tiling.first_row() + threadIdx.x * kPatch;
  const int64_t column = tiling.first_column() + threadIdx.y * kPatch;
  if (row >= length || column >= tiling.columns) return;
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    *reinterpret_cast<uint2*>(target + (column + i) * length + row) =
        tile[threadIdx.y * kPatch + i][threadIdx.x ^ threadIdx.y];
  }
}

__global__ __launch_bounds__(kSide* kSide) void transpose_kernel(const uint8_t* codes, uint8_t* target, Tiling tiling) {
  const int64_t row = tiling.first_row() + threadIdx.y * kPatch;
  const int64_t column = tiling.first_column() + threadIdx.x * kPatch;
  uint2 patch[kPatch] = {};
#pragma unroll
  for (int r = 0; r < kPatch; ++r) {
    if (row + r < tiling.rows && column < tiling.columns) {
      patch[r] = *reinterpret_cast<const uint2*>(codes + (row + r) * tiling.columns + column);
    }
  }
  store_transposed(patch, tiling, target);
}

struct Cast {
  const bf16* x;
  const bf16* gelu_input;
  Fp8Target target;
  uint8_t* transposed;
  float* partial_sums;  // [tiles down, columns], or null
  Tiling tiling;
};

__device__ void store_partial_sums(Floats<kPatch> sum, const Cast& p) {
  __shared__ Floats<kPatch> of_patches[kSide][kSide];
  of_patches[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  const unsigned thread = threadIdx.y * kSide + threadIdx.x;
  const int64_t column = p.tiling.first_column() + thread;
  if (thread >= kTile || column >= p.tiling.columns) return;
  float total = 0;
#pragma unroll
  for (const auto& patches : of_patches) total += patches[thread / kPatch][thread % kPatch];
  p.partial_sums[p.tiling.first_row() / kTile * p.tiling.columns + column] = total;
}

template <Function kFunction>
__global__ __launch_bounds__(kSide* kSide, 3) void cast_kernel(const __grid_constant__ Cast p) {
  constexpr int kRowsInFlight = kFunction == Function::gelu_grad ? kPatch / 2 : kPatch;
  const int64_t row = p.tiling.first_row() + threadIdx.y * kPatch;
  const int64_t column = p.tiling.first_column() + threadIdx.x * kPatch;
  const int rows = column < p.tiling.columns ? static_cast<int>(min(p.tiling.rows - row, int64_t{kPatch})) : 0;
  const auto index = [&](int r) { return (row + r) * p.tiling.columns + column; };
  Fp8Encoder encoder(p.target);
  Floats<kPatch> sum = filled<kPatch>(0);
  uint2 patch[kPatch];

#pragma unroll
  for (int first = 0; first < kPatch; first += kRowsInFlight) {
    Vector<bf16, kPatch> x[kRowsInFlight] = {};
    Vector<bf16, kPatch> gelu_input[kRowsInFlight] = {};
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (first + r >= rows) continue;
      x[r] = fetch<kPatch>(p.x + index(first + r));
      if constexpr (kFunction == Function::gelu_grad) gelu_input[r] = fetch<kPatch>(p.gelu_input + index(first + r));
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      Floats<kPatch> values = cast<float>(x[r]);
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        if constexpr (kFunction == Function::gelu) values[i] = gelu(values[i]);
        if constexpr (kFunction == Function::gelu_grad) values[i] *= gelu_slope(gelu_input[r][i]);
      }
      sum += values;
      patch[first + r] = encoder.encode(values);
      if (first + r < rows && p.target.codes != nullptr) {
        *reinterpret_cast<uint2*>(p.target.codes + index(first + r)) = patch[first + r];
      }
    }
  }
  if (p.transposed != nullptr) store_transposed(patch, p.tiling, p.transposed);
  if (p.partial_sums != nullptr) store_partial_sums(sum, p);
  encoder.record_amax();
}

template <typename T, int N>
__global__ void widen_kernel(const __nv_fp8_e4m3* codes, const float* scale, T* y, int64_t count) {
  const int64_t at = thread_in_grid() * N;
  if (at >= count) return;
  Floats<N> values = load<N>(codes + at);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= *scale;
  store(y + at, values);
}

/// One thread for each scaling.
__global__ void advance_kernel(op::Fp8Scaling* const* scalings, float largest_code) {
  op::Fp8Scaling scaling = *scalings[blockIdx.x];
  if (scaling.amax > 0 && isfinite(scaling.amax)) {
#pragma unroll
    for (size_t i = scaling.history.size() - 1; i > 0; --i) scaling.history[i] = scaling.history[i - 1];
    scaling.history[0] = scaling.amax;
  }
  scaling.amax = 0;
  float largest = 0;
  for (const float amax : scaling.history) largest = fmaxf(largest, amax);
  if (largest > 0) {
    const float below = fmaxf(ldexpf(1, ilogbf(largest) - ilogbf(largest_code)), op::AdvanceFp8Scalings::kLeastScale);
    scaling.scale = largest > below * largest_code ? 2 * below : below;
  }
  *scalings[blockIdx.x] = scaling;
}

}  // namespace

Launch transpose_codes(const Operand& codes, const Operand& transposed) {
  if (!transposed) return {};
  const Tiling tiling(codes);
  return launcher(transpose_kernel, tiling.geometry(), pointer<uint8_t>(codes), pointer<uint8_t>(transposed), tiling);
}

int64_t scratch_bytes(Context&, const op::MapToFp8&, const Instruction& call) {
  const Operand& sums = call.outputs[op::MapToFp8::kSums];
  return sums ? Tiling(call.inputs[0]).down() * sums.bytes() : 0;
}

Launch compile(Context&, const op::MapToFp8& map, const Instruction& call) {
  using Op = op::MapToFp8;
  const Operand& x = call.inputs[Op::kX];
  const Operand& codes = call.outputs[Op::kCodes];
  const Operand& transposed = call.outputs[Op::kTransposed];
  const Operand& sums = call.outputs[Op::kSums];
  if (x.dtype != DType::bf16) throw Error("device cuda casts only bf16 to fp8");
  const Cast arguments{pointer<bf16>(x),
                       pointer<bf16>(call.inputs[Op::kGeluInput]),
                       {call.inputs[Op::kScaling], codes, (codes ? codes : transposed).dtype},
                       pointer<uint8_t>(transposed),
                       sums ? pointer<float>(call.scratch) : nullptr,
                       Tiling(x)};
  const auto kernel = map.function == Function::identity ? cast_kernel<Function::identity>
                      : map.function == Function::gelu   ? cast_kernel<Function::gelu>
                                                         : cast_kernel<Function::gelu_grad>;
  const auto groups = static_cast<int>(arguments.tiling.down());
  return in_order({launcher(kernel, arguments.tiling.geometry(), arguments),
                   sums ? finish_column_sums(arguments.partial_sums, groups, x.columns(), {&sums, 1}) : Launch{}});
}

Launch compile(Context& context, const op::ToFp8&, const Instruction& call) {
  Instruction padded = call;
  padded.inputs.resize(op::MapToFp8::kGeluInput + 1);
  padded.outputs.resize(op::MapToFp8::kSums + 1);
  return compile(context, op::MapToFp8{}, padded);
}

Launch compile(Context&, const op::FromFp8&, const Instruction& call) {
  const Operand& y = call.outputs[0];
  return with_vectors(y.dtype, y.elements(), [&]<typename T, int N>() {
    return launcher(widen_kernel<T, N>, threads_for(y.elements() / N),
                    pointer<__nv_fp8_e4m3>(call.inputs[op::FromFp8::kCodes]),
                    pointer<float>(call.inputs[op::FromFp8::kScale]), pointer<T>(y), y.elements());
  });
}

Launch compile(Context&, const op::TransposeFp8&, const Instruction& call) {
  return transpose_codes(call.inputs[0], call.outputs[0]);
}

Launch compile(Context& context, const op::AdvanceFp8Scalings& advance, const Instruction& call) {
  std::vector<op::Fp8Scaling*> scalings;
  scalings.reserve(call.inputs.size());
  for (const Operand& scaling : call.inputs) scalings.push_back(pointer<op::Fp8Scaling>(scaling));
  return over_table(context, advance_kernel, 1, scalings, advance.largest_code);
}

}  // namespace whelp::cuda
