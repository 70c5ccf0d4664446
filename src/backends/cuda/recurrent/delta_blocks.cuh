#pragma once

#include "backends/cuda/mma/attention_tiles.cuh"

// The 16 × 16 blocks that a warp of the chunked delta rule computes with.

namespace whelp::cuda::delta {

using mma::first_column;
using mma::first_row;
using mma::Fragment;
using mma::Head;
using mma::kSide;
using mma::kThreads;
using mma::lane;
using mma::warp;

/// In f32. A lane has 2 rows of 4 columns.
using Block = mma::Accumulators<1, kSide>;

/// Of a lane's elements, in a matrix of blocks.
__device__ inline int row_in(int strip, int r) { return strip * kSide + first_row() + mma::row_offset(r); }
__device__ inline int column_in(int slice, int c) { return slice * kSide + first_column() + mma::column_offset(c); }

/// An A operand's matrices in the order of two B operands, or the reverse.
__device__ inline Fragment reordered(const Fragment& block) { return {block[0], block[2], block[1], block[3]}; }

/// Each of the four matrices, in its place.
__device__ inline Fragment transposed_matrices(const Fragment& block) {
  return {mma::transposed(block[0]), mma::transposed(block[1]), mma::transposed(block[2]), mma::transposed(block[3])};
}

/// sums += left · rightᵀ, of an A operand and two B operands.
template <typename T>
__device__ void add_product(Block& sums, const Fragment& left, const Fragment& right) {
  mma::multiply_add<T>(sums.blocks[0][0], left, right[0], right[1]);
  mma::multiply_add<T>(sums.blocks[0][1], left, right[2], right[3]);
}

/// To an A operand, and back.
template <typename T>
__device__ Fragment rounded(const Block& block) {
  return block.rounded<T>(0, 0);
}
template <typename T>
__device__ Block widened(const Fragment& fragment) {
  Block block;
  block.for_each([&](float& x, int r, int c) {
    const float2 pair = mma::unpack<T>(fragment[c / 2 * 2 + r]);
    x = c % 2 == 0 ? pair.x : pair.y;
  });
  return block;
}

__device__ inline void add_to(Block& sums, Block terms) {
  sums.for_each([&](float& sum, int r, int c) { sum += terms(r, c); });
}

/// Each row, or each column, times `factor(its index)`.
template <typename Factor>
__device__ Block rows_times(Block block, int strip, Factor factor) {
  block.for_each([&](float& x, int r, int) { x *= factor(row_in(strip, r)); });
  return block;
}
template <typename Factor>
__device__ Block columns_times(Block block, int slice, Factor factor) {
  block.for_each([&](float& x, int, int c) { x *= factor(column_in(slice, c)); });
  return block;
}

/// Calls `visit(element, its row)` in the lanes that have the diagonal.
template <typename Visitor>
__device__ void for_diagonal(Block block, int strip, Visitor visit) {
  if (first_row() / 2 != first_column() / 2) return;
#pragma unroll
  for (int r = 0; r < 2; ++r) visit(first_row() % 2 == 0 ? block(r, 2 * r) : block(r, 2 * r + 1), row_in(strip, r));
}

/// Calls `visit(dot, row)` once for each row of a strip, with its dot product in two tiles.
template <typename T, int kRows, int kDim, typename Visitor>
__device__ void for_row_dots(const mma::Tile<kRows, kDim>& a, const mma::Tile<kRows, kDim>& b, int strip,
                             Visitor visit) {
  Block dots = {};
#pragma unroll
  for (int slice = 0; slice < kDim / kSide; ++slice) {
    const Fragment left = a.left(strip, 0, slice);
    add_product<T>(dots, left, &a == &b ? reordered(left) : b.right_by_rows(strip, slice));
  }
  for_diagonal(dots, strip, visit);
}

/// Writes an A operand to a strip and a slice of the tokens from `first` on. Neighbouring lanes trade halves, so that
/// each store fills whole sectors.
__device__ inline void write_block(const Head& head, int first, int strip, int slice, const Fragment& block) {
  const int half = lane() % 2;
  const int t = first + first_row();
  uint2* in_first_row = reinterpret_cast<uint2*>(head[t] + 2 * slice + half) + lane() / 2 % 2;
  const int rows = 2 * slice + half < head.chunks ? head.length - t : 0;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const uint32_t traded = __shfl_xor_sync(kAllLanes, half == 0 ? block[2 + r] : block[r], 1);
    const uint2 pairs = half == 0 ? uint2{block[r], traded} : uint2{traded, block[2 + r]};
    const int down = strip * kSide + mma::row_offset(r);
    if (down < rows) in_first_row[2 * down * head.stride] = pairs;
  }
}

/// What the head lacks is 0.
__device__ inline Fragment read_block(const Head& head, int first, int strip, int slice) {
  Fragment block = {};
#pragma unroll
  for (int matrix = 0; matrix < 4; ++matrix) {
    const int t = first + row_in(strip, matrix % 2);
    const int word = 2 * slice + matrix / 2;
    const auto* pair = reinterpret_cast<const uint32_t*>(head[t] + word) + lane() % 4;
    if (t < head.length && word < head.chunks) block[matrix] = *pair;
  }
  return block;
}

/// All threads start to copy an object to shared memory.
template <typename Object>
__device__ void start_copy(Object& target, const Object& source) {
  constexpr int kWords = sizeof(Object) / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < kWords; first += kThreads) {
    const int word = first + static_cast<int>(threadIdx.x % kThreads);
    if (word >= kWords) break;
    mma::copy_async(mma::shared_address(&target) + word * sizeof(uint4),
                    reinterpret_cast<const uint4*>(&source) + word);
  }
}

}  // namespace whelp::cuda::delta
