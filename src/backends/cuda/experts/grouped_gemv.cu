#include "backends/cuda/experts/operands.cuh"
#include "backends/cuda/quant/blocks.cuh"
#include "backends/cuda/runtime/overlap.cuh"

// For decoding, bound by reading the chosen experts' matrices. A warp has one slot and a few rows of its expert.
// Neighbouring slots run at the same time, so those of one expert share its rows in the cache.

namespace whelp::cuda {
namespace {

constexpr int kWarps = 4;
/// Of a warp.
constexpr int kRows = 2;
/// Of a lane, for each row, in one round.
constexpr int kLoads = 4;

/// Each lane's part of the dot products.
template <typename T, typename Weight>
__device__ Floats<kRows> dots(const GroupedMatmul::Product& product, int slot, int64_t first_row) {
  constexpr int kStride = kWarp * 8;
  const int k = product.x.columns;
  const T* const x = product.x.of<T>(slot);
  const Weight* const rows = static_cast<const Weight*>(product.matrices) + first_row * k;
  Floats<kRows> sums = filled<kRows>(0);
#pragma unroll 1
  for (int start = threadIdx.x % kWarp * 8; start < k; start += kLoads * kStride) {
    Vector<Weight, 8> weights[kLoads][kRows];
#pragma unroll
    for (int i = 0; i < kLoads * kRows; ++i) {
      weights[i / kRows][i % kRows] = fetch<8>(rows + i % kRows * k + min(start + i / kRows * kStride, k - 8));
    }
#pragma unroll
    for (int u = 0; u < kLoads; ++u) {
      const Floats<8> values = start + u * kStride < k ? load<8>(x + start + u * kStride) : filled<8>(0);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Floats<8> own = widened(weights[u][row]);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[row] += values[i] * own[i];
      }
    }
  }
  return sums;
}

template <typename T, typename Weight>
__device__ Floats<kRows> first_dots(const GroupedMatmul& p, int slot, int64_t first_row) {
  if constexpr (std::is_same_v<Weight, BlockMatrix>) {
    const T* const x = p.first.x.of<T>(slot);
    const std::byte* const rows[kRows] = {p.blocks.row(first_row), p.blocks.row(first_row + 1)};
    return dots_with_blocks<T>(p.blocks.type, rows, p.first.x.columns,
                               [=](int column) { return load<16>(x + column); });
  } else {
    return dots<T, Weight>(p.first, slot, first_row);
  }
}

template <typename T, typename Weight>
__global__ __launch_bounds__(kWarps* kWarp, 6) void gemv_kernel(const GroupedMatmul p) {
  await_earlier_kernels();
  const int slot = blockIdx.x;
  const int lane = threadIdx.x % kWarp;
  const int column = (blockIdx.y * kWarps + threadIdx.x / kWarp) * kRows;
  if (column >= p.n) return;
  int earlier = 0;
#pragma unroll 4
  for (int other = lane; other < p.routes.experts; other += kWarp) earlier += p.routes.offsets[other + 1] <= slot;
  const int64_t first_row = int64_t{__reduce_add_sync(kAllLanes, earlier)} * p.n + column;

  const Floats<kRows> scales = p.scales != nullptr ? load<kRows>(p.scales + first_row) : filled<kRows>(1);
  const Floats<kRows> sums = first_dots<T, Weight>(p, slot, first_row);
  const Floats<kRows> lora = p.has_lora() ? dots<T, T>(p.lora, slot, first_row) : filled<kRows>(0);
  float own = 0;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float sum = lanes_sum(scales[row] * sums[row] + lora[row]);
    if (lane == row) own = sum;
  }
  if (lane < kRows) write_at<T>(p, slot, column + lane, own);
}

}  // namespace

Launch grouped_gemv(const Context& context, const GroupedMatmul& problem) {
  const dim3 blocks(problem.routes.slot_count, ceil_div(problem.n, kWarps * kRows));
  return with_type(problem.dtype, [&]<typename T>() {
    const auto kernel = problem.has_blocks()        ? gemv_kernel<T, BlockMatrix>
                        : problem.scales != nullptr ? gemv_kernel<T, int8_t>
                                                    : gemv_kernel<T, T>;
    return overlapping_launcher(context, kernel, {blocks, kWarps * kWarp}, problem);
  });
}

}  // namespace whelp::cuda
