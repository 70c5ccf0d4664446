#include "backends/cuda/experts/operands.cuh"
#include "backends/cuda/quant/blocks.cuh"

// Grouped matmuls for f32 and for odd sizes, bound by shared memory. A block has a tile of 128 × 32, and a thread 4 × 4
// of it.

namespace whelp::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = SlotTile::kMostSlots;
constexpr int kColumns = 32;
constexpr int kSlice = 32;
constexpr int kOwn = 4;
constexpr int kCodesPerWord = packed_format(8).block;

/// Of a tile's rows or columns. `element(i, k)` is 0 outside the matrix.
template <int kCount>
struct Side {
  /// Neighbouring threads read neighbouring elements.
  template <typename Element>
  __device__ void stage(int first_k, bool runs_along_k, Element element) {
#pragma unroll 4
    for (int index = threadIdx.x; index < kCount * kSlice; index += kThreads) {
      const int i = runs_along_k ? index / kSlice : index % kCount;
      const int k = runs_along_k ? index % kSlice : index / kCount;
      values[k][i] = element(i, first_k + k);
    }
  }

  /// Likewise, of `rows` rows of blocks, which are whole slices.
  __device__ void stage(int first_k, const BlockMatrix& blocks, int64_t first_row, int rows) {
    static_assert(kCount * kSlice <= 8 * kThreads);
    const int i = threadIdx.x % kCount;
    const int k = threadIdx.x / kCount * 8;
    if (k >= kSlice) return;
    const Floats<8> weights = i < rows ? weights_at(blocks.type, blocks.row(first_row + i), first_k + k) : filled<8>(0);
#pragma unroll
    for (int j = 0; j < 8; ++j) values[k + j][i] = weights[j];
  }

  alignas(16) float values[kSlice][kCount + kOwn];
};

struct Sums {
  [[nodiscard]] __device__ static int first_row() { return threadIdx.x / (kColumns / kOwn) * kOwn; }
  [[nodiscard]] __device__ static int first_column() { return threadIdx.x % (kColumns / kOwn) * kOwn; }

  /// Once the sides are staged.
  __device__ void add(const Side<kRows>& a, const Side<kColumns>& b) {
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < kSlice; ++k) {
      const Floats<kOwn> left = load<kOwn>(&a.values[k][first_row()]);
      const Floats<kOwn> right = load<kOwn>(&b.values[k][first_column()]);
#pragma unroll
      for (int i = 0; i < kOwn * kOwn; ++i) own[i] += left[i / kOwn] * right[i % kOwn];
    }
    __syncthreads();
  }

  /// visit(row, column, sum), for those within the bounds.
  template <typename Visit>
  __device__ void for_each(int rows, int columns, Visit visit) {
#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) {
      const int row = first_row() + i / kOwn;
      const int column = first_column() + i % kOwn;
      if (row < rows && column < columns) visit(row, column, own[i]);
    }
  }

  float own[kOwn * kOwn] = {};
};

template <typename T>
__global__ __launch_bounds__(kThreads) void matmul_kernel(const GroupedMatmul p) {
  __shared__ Side<kRows> a;
  __shared__ Side<kColumns> b;
  const SlotTile tile = p.tiles[blockIdx.x];
  const int rows = tile.end - tile.first;
  if (rows == 0) return;
  const int left = blockIdx.y * kColumns;
  const int64_t first_row = int64_t{tile.expert} * p.n + left;
  Sums sums;
  const auto add = [&](const GroupedMatmul::Product& product, bool are_codes, bool are_blocks) {
    const int length = product.x.columns;
    const int64_t row_length = are_codes ? round_up(length, kCodesPerWord) : length;
    for (int first_k = 0; first_k < length; first_k += kSlice) {
      a.stage(first_k, true, [&](int row, int k) {
        return row < rows && k < length ? static_cast<float>(product.x.of<T>(tile.first + row)[k]) : 0;
      });
      const auto weight = [&](int column, int k) -> float {
        if (left + column >= p.n || k >= length) return 0;
        const int64_t place = p.transposed ? (int64_t{tile.expert} * length + k) * p.n + left + column
                                           : (first_row + column) * row_length + k;
        return are_codes ? static_cast<const int8_t*>(product.matrices)[place] * p.scales[first_row + column]
                         : static_cast<float>(static_cast<const T*>(product.matrices)[place]);
      };
      if (are_blocks) {
        b.stage(first_k, p.blocks, first_row, p.n - left);
      } else {
        b.stage(first_k, !p.transposed, weight);
      }
      sums.add(a, b);
    }
  };
  add(p.first, p.scales != nullptr, p.has_blocks());
  add(p.lora, false, false);
  sums.for_each(rows, p.n - left,
                [&](int row, int column, float sum) { write_at<T>(p, tile.first + row, left + column, sum); });
}

template <typename T>
__global__ __launch_bounds__(kThreads) void outer_products_kernel(const GroupedOuterProducts p) {
  __shared__ Side<kRows> a;
  __shared__ Side<kColumns> b;
  const int left = blockIdx.x * kColumns;
  const int top = blockIdx.y * kRows;
  const int expert = blockIdx.z;
  const int end = p.routes.offsets[expert + 1];
  const auto element = [&](const SlotRows& side, int column, int slot) {
    return slot < end && column < side.columns ? static_cast<float>(side.of<T>(slot)[column]) : 0;
  };
  Sums sums;
  for (int first = p.routes.offsets[expert]; first < end; first += kSlice) {
    a.stage(first, false, [&](int row, int slot) { return element(p.dy, top + row, slot); });
    b.stage(first, false, [&](int column, int slot) { return element(p.x, left + column, slot); });
    sums.add(a, b);
  }
  sums.for_each(p.dy.columns - top, p.x.columns - left, [&](int row, int column, float sum) {
    const int64_t place = (int64_t{expert} * p.dy.columns + top + row) * p.x.columns + left + column;
    p.result[place] = total_at(p, place, sum);
  });
}

}  // namespace

Launch grouped_matmul_on_cuda_cores(const GroupedMatmul& problem) {
  const dim3 blocks(problem.most_tiles(), ceil_div(problem.n, kColumns));
  return with_type(problem.dtype,
                   [&]<typename T>() { return launcher(matmul_kernel<T>, {blocks, kThreads}, problem); });
}

Launch outer_products_on_cuda_cores(const GroupedOuterProducts& problem) {
  const dim3 blocks(ceil_div(problem.x.columns, kColumns), ceil_div(problem.dy.columns, kRows), problem.routes.experts);
  return with_type(problem.dtype,
                   [&]<typename T>() { return launcher(outer_products_kernel<T>, {blocks, kThreads}, problem); });
}

}  // namespace whelp::cuda
