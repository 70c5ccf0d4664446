#pragma once

#include <algorithm>

#include "backends/cuda/quant/fp8.cuh"

// What a norm and its gradient share. Both are bound by memory, so every tensor is touched once. A block holds a few
// whole rows in registers, one vector to a thread; a thread stays with its columns, which makes the sums over rows
// cheap. Threads pair up by half warps, because widths such as 384 fill those exactly.

namespace whelp::cuda {

constexpr int kHalfWarp = kWarp / 2;
constexpr int kUsualThreads = 384;
constexpr int kMaxThreads = 2 * kUsualThreads;
/// Rows too wide for that give each thread this many vectors, in local memory.
constexpr int kManyVectors = 12;

struct RowLayout {
  explicit RowLayout(const Operand& x) {
    const int64_t vectors = x.columns() / vector_length(x.columns());
    if (vectors > kMaxThreads * kManyVectors) {
      throw Error("device cuda has no layer_norm for rows of " + std::to_string(x.columns()));
    }
    is_wide = vectors > kMaxThreads;
    const int64_t needed = is_wide ? ceil_div(vectors, kManyVectors) : vectors;
    threads.x = round_up(needed, needed > kUsualThreads / 2 ? kWarp : kHalfWarp);
    threads.y = std::max(kUsualThreads / threads.x / 2 * 2, 1U);
    row_blocks = ceil_div(x.rows(), threads.y);
  }

  dim3 threads;
  bool is_wide;
  int64_t row_blocks;
};

/// Sums over the threads of a row. Successive calls must alternate `phase`, which saves a barrier.
__device__ inline float2 row_sum(float2 value, int phase) {
  __shared__ float2 of_half_warps[2][kMaxThreads / kHalfWarp];
  const unsigned count = blockDim.x / kHalfWarp;
  float2* row = of_half_warps[phase] + threadIdx.y * count;
  value = {lanes_sum<kHalfWarp>(value.x), lanes_sum<kHalfWarp>(value.y)};
  if (threadIdx.x % kHalfWarp == 0) row[threadIdx.x / kHalfWarp] = value;
  __syncthreads();
  float2 sum = row[0];
  for (unsigned i = 1; i < count; ++i) sum = {sum.x + row[i].x, sum.y + row[i].y};
  return sum;
}

/// Calls visit(index, column) for each of this thread's vectors in a row.
template <int N, int kVectors, typename Visitor>
__device__ void for_own_vectors(bool row_exists, int columns, Visitor visit) {
#pragma unroll 1
  for (int v = 0; v < kVectors; ++v) {
    const int column = static_cast<int>(v * blockDim.x + threadIdx.x) * N;
    if (row_exists && column < columns) visit(kVectors == 1 ? 0 : v, column);
  }
}

/// Takes the place of an Fp8Encoder in a kernel that casts nothing.
struct NoEncoder {
  __device__ explicit NoEncoder(const Fp8Target&) {}
  __device__ void record_amax() const {}
};

/// Calls `make<T, N, Encoder>()`.
template <typename Make>
Launch with_encoder(const Operand& x, const Fp8Target& cast, Make make) {
  if (cast.codes == nullptr) {
    return with_vectors(x.dtype, x.columns(),
                        [&]<typename T, int N>() { return make.template operator()<T, N, NoEncoder>(); });
  }
  if (x.dtype != DType::bf16 || vector_length(x.columns()) != 8)
    throw Error("device cuda casts only whole vectors of bf16 to fp8");
  return make.template operator()<bf16, 8, Fp8Encoder>();
}

}  // namespace whelp::cuda
