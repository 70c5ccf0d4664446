#pragma once

#include "backends/cuda/mma/fragments.cuh"
#include "backends/cuda/runtime/global_stores.cuh"

// The three matmuls between a patch of a full-width tensor, the same tokens of a low-rank one (LoRA's down projection),
// and the patch's weights.
//
// A matmul does not mind the order of the columns as long as both operands agree. So a lane holds 8 neighbours of a
// row, which move in one access, and its j-th pair of them belongs to the patch's matrix j.

namespace whelp::cuda::mma {

constexpr int kMatrixSide = 8;
constexpr int kPatchTokens = 2 * kMatrixSide;
constexpr int kPatchMatrices = 4;
constexpr int kPatchColumns = kPatchMatrices * kMatrixSide;

__device__ inline int lane_row() { return static_cast<int>(threadIdx.x % kWarp / 4); }
/// The first of this lane's two columns of a matrix.
__device__ inline int lane_pair() { return static_cast<int>(threadIdx.x % 4 * 2); }
/// The first of this lane's 8 columns of a patch.
__device__ inline int lane_column() { return static_cast<int>(threadIdx.x % 4 * kMatrixSide); }
/// The patch's column that this lane's row of a transposed matrix j is.
__device__ inline int transposed_column(int j) { return lane_row() / 2 * kMatrixSide + 2 * j + lane_row() % 2; }

template <typename T>
__device__ Fragment fetch_fragment(const T* source) {
  return fetch<4>(reinterpret_cast<const uint32_t*>(source));
}

template <typename T>
struct Patch {
  /// This lane's elements of matrices j, in the order of an MMA's sums.
  __device__ Floats<4> get(int j) const {
    const float2 above = unpack<T>(halves[0][j]);
    const float2 below = unpack<T>(halves[1][j]);
    return {above.x, above.y, below.x, below.y};
  }
  __device__ void set(int j, const Floats<4>& values) {
    halves[0][j] = pack<T>(values[0], values[1]);
    halves[1][j] = pack<T>(values[2], values[3]);
  }

  /// From and to the patch's first element in global memory, for the first `tokens` of its rows.
  __device__ void read(const T* corner, int64_t row_stride, int64_t tokens) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half * kMatrixSide + lane_row();
      if (row < tokens) halves[half] = fetch_fragment(corner + row * row_stride + lane_column());
    }
  }
  __device__ void write(T* corner, int64_t row_stride, int64_t tokens) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half * kMatrixSide + lane_row();
      if (row < tokens)
        store_global(reinterpret_cast<uint32_t*>(corner + row * row_stride + lane_column()), halves[half]);
    }
  }

  /// The upper 8 tokens and the lower.
  Fragment halves[2];
};

/// The same tokens of a low-rank tensor: for each 8 of the rank, the upper matrix and the lower.
template <int kRank>
struct LowRank {
  uint32_t matrices[kRank / kMatrixSide][2];
};

/// A patch's weights, by 8 of the rank and by matrix. Their rows are columns of the patch, or with kByRank the reverse.
template <int kRank, bool kByRank>
struct Weights {
  __device__ Weights<kRank, !kByRank> flipped() const {
    Weights<kRank, !kByRank> result;
#pragma unroll
    for (int r = 0; r < kRank / kMatrixSide; ++r) {
#pragma unroll
      for (int j = 0; j < kPatchMatrices; ++j) result.matrices[r][j] = transposed(matrices[r][j]);
    }
    return result;
  }

  Fragment matrices[kRank / kMatrixSide];
};

/// From the patch's first row of b [columns, rank]. Those past `columns` are 0.
template <int kRank, typename T>
__device__ Weights<kRank, false> weights_by_column(const T* b, int columns) {
  Weights<kRank, false> weights{};
#pragma unroll
  for (int j = 0; j < kPatchMatrices; ++j) {
    if (transposed_column(j) >= columns) continue;
#pragma unroll
    for (int r = 0; r < kRank / kMatrixSide; ++r) {
      weights.matrices[r][j] =
          *reinterpret_cast<const uint32_t*>(b + transposed_column(j) * kRank + r * kMatrixSide + lane_pair());
    }
  }
  return weights;
}

/// Likewise, from its first column of a [rank, row_stride].
template <int kRank, typename T>
__device__ Weights<kRank, true> weights_by_rank(const T* a, int64_t row_stride, int columns) {
  Weights<kRank, true> weights{};
  if (lane_column() >= columns) return weights;
#pragma unroll
  for (int r = 0; r < kRank / kMatrixSide; ++r) {
    weights.matrices[r] = fetch_fragment(a + (r * kMatrixSide + lane_row()) * row_stride + lane_column());
  }
  return weights;
}

/// Matrices j of patch + scale · low_rank · weightsᵀ.
template <typename T, int kRank>
__device__ Floats<4> plus_low_rank(const Patch<T>& patch, int j, float scale, const LowRank<kRank>& low_rank,
                                   const Weights<kRank, false>& weights) {
  Floats<4> term = filled<4>(0);
  if constexpr (kRank == kMatrixSide) {
    multiply_add<T>(term, {low_rank.matrices[0][0], low_rank.matrices[0][1], 0, 0}, weights.matrices[0][j], 0);
  } else {
#pragma unroll
    for (int r = 0; r < kRank / kMatrixSide; r += 2) {
      const Fragment left{low_rank.matrices[r][0], low_rank.matrices[r][1], low_rank.matrices[r + 1][0],
                          low_rank.matrices[r + 1][1]};
      multiply_add<T>(term, left, weights.matrices[r][j], weights.matrices[r + 1][j]);
    }
  }
  Floats<4> sum = patch.get(j);
#pragma unroll
  for (int i = 0; i < 4; ++i) sum[i] += scale * term[i];
  return sum;
}

/// [tokens, rank], summed over columns.
template <int kRank>
struct LowRankSums {
  /// Adds patch · weights.
  template <typename T>
  __device__ void add(const Patch<T>& patch, const Weights<kRank, true>& weights) {
    const auto& [upper, lower] = patch.halves;
#pragma unroll
    for (int j = 0; j < kPatchMatrices; j += 2) {
#pragma unroll
      for (int r = 0; r < kRank / kMatrixSide; ++r) {
        multiply_add<T>(sums[r], {upper[j], lower[j], upper[j + 1], lower[j + 1]}, weights.matrices[r][j],
                        weights.matrices[r][j + 1]);
      }
    }
  }

  Floats<4> sums[kRank / kMatrixSide] = {};
};

/// [a patch's columns, rank], summed over tokens.
template <int kRank>
struct WeightSums {
  /// Adds patchᵀ · low_rank.
  template <typename T>
  __device__ void add(const Patch<T>& patch, const LowRank<kRank>& low_rank) {
    const auto& [upper, lower] = patch.halves;
    Fragment left[kPatchMatrices / 2];
#pragma unroll
    for (int j = 0; j < kPatchMatrices; j += 2) {
      left[j / 2] = {transposed(upper[j]), transposed(upper[j + 1]), transposed(lower[j]), transposed(lower[j + 1])};
    }
#pragma unroll
    for (int r = 0; r < kRank / kMatrixSide; ++r) {
      const uint32_t low = transposed(low_rank.matrices[r][0]);
      const uint32_t high = transposed(low_rank.matrices[r][1]);
#pragma unroll
      for (int j = 0; j < kPatchMatrices; j += 2) multiply_add<T>(sums[j / 2][r], left[j / 2], low, high);
    }
  }

  /// To the patch's first row of [columns, rank].
  __device__ void write_by_column(float* target, int columns) const {
    for_each_pair(columns, [&](int column, int rank, const Floats<2>& pair) {
      store_global(target + column * kRank + rank, pair);
    });
  }
  /// To its first column of [rank, row_stride].
  __device__ void write_by_rank(float* target, int64_t row_stride, int columns) const {
    for_each_pair(columns, [&](int column, int rank, const Floats<2>& pair) {
      target[rank * row_stride + column] = pair[0];
      target[(rank + 1) * row_stride + column] = pair[1];
    });
  }

  template <typename Visitor>
  __device__ void for_each_pair(int columns, Visitor visit) const {
#pragma unroll
    for (int j = 0; j < kPatchMatrices; ++j) {
      if (transposed_column(j) >= columns) continue;
#pragma unroll
      for (int r = 0; r < kRank / kMatrixSide; ++r) {
        const Floats<4>& four = sums[j / 2][r];
        visit(transposed_column(j), r * kMatrixSide + lane_pair(), Floats<2>{four[j % 2 * 2], four[j % 2 * 2 + 1]});
      }
    }
  }

  Floats<4> sums[kPatchMatrices / 2][kRank / kMatrixSide] = {};
};

}  // namespace whelp::cuda::mma
