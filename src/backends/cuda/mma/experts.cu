#include "backends/cuda/experts/operands.cuh"
#include "backends/cuda/mma/block_gemm.cuh"
#include "backends/cuda/mma/experts.h"
#include "backends/cuda/quant/blocks.cuh"

// A block has one tile, and gathers its tokens' rows as it copies them.

namespace whelp::cuda::mma {
namespace {

/// Up to so many columns, thin tiles read the other operand again for each 16, and are still faster.
constexpr int kMostThinColumns = 32;

template <typename T>
__device__ void stage_codes(uint32_t target, const int8_t* source) {
  const Vector<T, 8> values = cast<T>(source != nullptr ? widened(fetch<8>(source)) : filled<8>(0));
  copy_words<T, 8>(__cvta_shared_to_generic(target), &values);
}

template <typename T, typename Weight, typename Tile, bool kTransposed>
__device__ void add_product(BlockGemm<T, Tile, false, kTransposed>& gemm, const GroupedMatmul::Product& product,
                            const SlotTile& tile, int left, int n) {
  using Gemm = BlockGemm<T, Tile, false, kTransposed>;
  using Weights = typename Gemm::B::template Sources<Weight>;
  const int k = product.x.columns;
  const Weight* const matrix = static_cast<const Weight*>(product.matrices) + int64_t{tile.expert} * n * k;
  const typename Gemm::A::template Sources<T> x(tile.end - tile.first,
                                                [&](int row) { return product.x.of<T>(tile.first + row); });
  gemm.add(k, [&](int first_k, uint32_t a, uint32_t b) {
    x.copy(a, first_k, k);
    if constexpr (kTransposed) {
      Weights(k - first_k, [&](int row) { return matrix + int64_t{first_k + row} * n; }).copy(b, left, n);
    } else {
      const Weights weights(n - left, [&](int row) { return matrix + int64_t{left + row} * k; });
      if constexpr (std::is_same_v<Weight, int8_t>) {
        weights.for_each(b, first_k, k, [](uint32_t target, const int8_t* source) { stage_codes<T>(target, source); });
      } else {
        weights.copy(b, first_k, k);
      }
    }
  });
}

/// As add_product, where each thread decodes one run of each slice. Rows of blocks are whole slices.
template <typename T>
__device__ void add_blocks(BlockGemm<T, WideTile, false, false>& gemm, const GroupedMatmul& p, const SlotTile& tile,
                           int left) {
  using Gemm = BlockGemm<T, WideTile, false, false>;
  constexpr int kRun = 16;
  static_assert(WideTile::kSlice == 2 * kRun && WideTile::kColumns == kGemmThreads / 2);
  const int k = p.first.x.columns;
  const int own_row = threadIdx.x / 2;
  const int own_k = threadIdx.x % 2 * kRun;
  const std::byte* const row = p.blocks.row(int64_t{tile.expert} * p.n + min(left + own_row, p.n - 1));
  const typename Gemm::A::template Sources<T> x(tile.end - tile.first,
                                                [&](int slot) { return p.first.x.of<T>(tile.first + slot); });
  gemm.add(k, [&](int first_k, uint32_t a, uint32_t b) {
    x.copy(a, first_k, k);
    const Vector<T, kRun> weights = visit_blocks(p.blocks.type, [&]<typename Block>(Block) {
      return cast<T>(BlockRun<kRun, Block>(row, first_k + own_k).quick_weights());
    });
    copy_words<T, kRun>(__cvta_shared_to_generic(b + own_row * Gemm::B::kPitch + own_k * sizeof(T)), &weights);
  });
}

template <typename T, typename Weight, typename Tile, bool kTransposed>
__global__ __launch_bounds__(kGemmThreads, Tile::kResidentBlocks) void matmul_kernel(const GroupedMatmul p) {
  const int across = (p.n + Tile::kColumns - 1) / Tile::kColumns;
  const SlotTile tile = p.tiles[blockIdx.x / across];
  const int rows = tile.end - tile.first;
  if (rows == 0) return;
  const int left = blockIdx.x % across * Tile::kColumns;

  BlockGemm<T, Tile, false, kTransposed> gemm;
  static_assert(decltype(gemm)::kRows == SlotTile::kMostSlots);
  if constexpr (std::is_same_v<Weight, BlockMatrix>) {
    add_blocks<T>(gemm, p, tile, left);
  } else {
    add_product<T, Weight>(gemm, p.first, tile, left, p.n);
  }
  if constexpr (std::is_same_v<Weight, int8_t>) {
    gemm.for_each_pair(rows, p.n - left, [&](int, int column, float& first, float& second) {
      const Floats<2> scales = load<2>(p.scales + int64_t{tile.expert} * p.n + left + column);
      first *= scales[0];
      second *= scales[1];
    });
  }
  if (p.has_lora()) add_product<T, T>(gemm, p.lora, tile, left, p.n);
  T* const y = static_cast<T*>(p.y) + int64_t{tile.first} * p.n + left;
  gemm.for_each_pair(rows, p.n - left, [&](int row, int column, float first, float second) {
    Floats<2> pair{p.factor * first, p.factor * second};
    if (p.accumulate) pair += load<2>(y + row * p.n + column);
    store(y + row * p.n + column, pair);
  });
}

/// A tile's rows are columns of `a`, and its columns those of `b`. They are dy and x, or x and dy if dy is the thin
/// one. All experts take their turn at some columns of `a` before the next, which keeps those of all tokens in the
/// cache.
template <typename T, typename Tile>
__global__ __launch_bounds__(kGemmThreads,
                             Tile::kResidentBlocks) void outer_products_kernel(const GroupedOuterProducts p,
                                                                               const SlotRows a, const SlotRows b,
                                                                               int a_stride, int b_stride) {
  using Gemm = BlockGemm<T, Tile, true, true>;
  const int left = blockIdx.x * Tile::kColumns;
  const int expert = blockIdx.y;
  const int top = blockIdx.z * Gemm::kRows;
  const int begin = p.routes.offsets[expert];
  const int slots = p.routes.offsets[expert + 1] - begin;

  Gemm gemm;
  gemm.add(slots, [&](int first, uint32_t a_stage, uint32_t b_stage) {
    const typename Gemm::A::template Sources<T> a_rows(slots - first,
                                                       [&](int row) { return a.of<T>(begin + first + row); });
    const typename Gemm::B::template Sources<T> b_rows(slots - first,
                                                       [&](int row) { return b.of<T>(begin + first + row); });
    a_rows.copy(a_stage, top, a.columns);
    b_rows.copy(b_stage, left, b.columns);
  });
  const int64_t corner = int64_t{expert} * a.columns * b.columns + int64_t{top} * a_stride + int64_t{left} * b_stride;
  const auto place = [&](int row, int column) { return corner + (row * a_stride + column * b_stride); };
  // All that is there is read before any is written, so that the reads overlap.
  gemm.for_each_pair(a.columns - top, b.columns - left, [&](int row, int column, float& first, float& second) {
    first = total_at(p, place(row, column), first);
    second = total_at(p, place(row, column + 1), second);
  });
  gemm.for_each_pair(a.columns - top, b.columns - left, [&](int row, int column, float first, float second) {
    p.result[place(row, column)] = first;
    p.result[place(row, column + 1)] = second;
  });
}

template <typename T, typename Weight, typename Tile, bool kTransposed>
Launch launch_matmul(const GroupedMatmul& p) {
  const auto blocks = static_cast<unsigned>(p.most_tiles() * ceil_div(p.n, Tile::kColumns));
  return launcher(matmul_kernel<T, Weight, Tile, kTransposed>,
                  {blocks, kGemmThreads, BlockGemm<T, Tile, false, kTransposed>::kSharedBytes}, p);
}

/// Calls `make<T, Tile>()`.
template <typename Make>
Launch with_tile(DType dtype, int columns, Make make) {
  const auto with = [&]<typename T>() {
    return columns <= kMostThinColumns ? make.template operator()<T, ThinTile>()
                                       : make.template operator()<T, WideTile>();
  };
  return dtype == DType::bf16 ? with.template operator()<bf16>() : with.template operator()<f16>();
}

}  // namespace

Launch grouped_matmul(const GroupedMatmul& problem) {
  return with_tile(problem.dtype, problem.n, [&]<typename T, typename Tile>() {
    if (problem.has_blocks()) return launch_matmul<T, BlockMatrix, WideTile, false>(problem);
    if (problem.scales != nullptr) return launch_matmul<T, int8_t, WideTile, false>(problem);
    return problem.transposed ? launch_matmul<T, T, Tile, true>(problem) : launch_matmul<T, T, Tile, false>(problem);
  });
}

Launch outer_products(const GroupedOuterProducts& problem) {
  const bool swaps = problem.dy.columns <= kMostThinColumns;
  const SlotRows a = swaps ? problem.x : problem.dy;
  const SlotRows b = swaps ? problem.dy : problem.x;
  const int row_length = problem.x.columns;
  return with_tile(problem.dtype, b.columns, [&]<typename T, typename Tile>() {
    using Gemm = BlockGemm<T, Tile, true, true>;
    const dim3 blocks(ceil_div(b.columns, Tile::kColumns), problem.routes.experts, ceil_div(a.columns, Gemm::kRows));
    return launcher(outer_products_kernel<T, Tile>, {blocks, kGemmThreads, Gemm::kSharedBytes}, problem, a, b,
                    swaps ? 1 : row_length, swaps ? row_length : 1);
  });
}

}  // namespace whelp::cuda::mma
