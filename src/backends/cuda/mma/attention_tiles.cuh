#pragma once

#include "backends/cuda/mma/fragments.cuh"

// Tiles of a head's vectors in shared memory, and the two matmuls that a warp makes of them.

namespace whelp::cuda::mma {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
/// What a block may have on sm_86 and sm_89.
constexpr int kMaxSharedBytes = 99 * 1024;
/// Of all banks side by side.
constexpr int kBankBytes = 128;

/// The side of a Fragment. So many rows are a strip, and so many columns a slice.
constexpr int kSide = 16;
/// Vectors move, and are counted, in chunks.
using Chunk = uint4;
constexpr int kChunkElements = 8;

__device__ inline int lane() { return static_cast<int>(threadIdx.x % kWarp); }
/// The shuffle tells the compiler that all lanes agree.
__device__ inline int warp() { return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarp), 0); }

/// A hand-picked shape of a kernel's work.
struct Tiling {
  /// The head size, with its padding.
  int dim;
  /// Of the tokens that a warp owns.
  int strips;
  /// The tokens that it meets at a time.
  int step;
  /// The slices of its own vectors that stay in registers: as many as there is room for.
  int held;
  /// That share a multiprocessor's registers.
  int blocks;
  /// Where a head's sums outgrow a warp's registers, so many warps own the same tokens. Each works out the same scores,
  /// and sums its part of the columns.
  int parts = 1;

  [[nodiscard]] constexpr int part_columns() const { return dim / parts; }
};

template <typename Shared>
__device__ Shared& shared_memory() {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  extern __shared__ __align__(kBankBytes) Chunk shared_chunks[];  // NOLINT(*-non-const-global-variables): per block
  return *reinterpret_cast<Shared*>(shared_chunks);
}

/// After this barrier, all that the block has started to copy is there.
__device__ inline void await_tiles() {
  commit_copies();
  await_copies();
  __syncthreads();
}

/// One head's vectors in one sequence, in global memory.
struct Head {
  Chunk* start;
  int stride, chunks, length;

  __device__ Chunk* operator[](int t) const { return start + int64_t{t} * stride; }
};

/// A warp's [kStrips · 16, kWidth] floats. A lane has kRows × kColumns of them.
template <int kStrips, int kWidth>
struct Accumulators {
  static constexpr int kRows = 2 * kStrips;
  static constexpr int kColumns = kWidth / 4;
  Floats<4> blocks[kStrips][kWidth / 8];

  __device__ float& operator()(int r, int c) { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  /// Calls `visit(element, r, c)`.
  template <typename Visitor>
  __device__ void for_each(Visitor visit) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) visit((*this)(r, c), r, c);
    }
  }

  /// As the A operand of another MMA.
  template <typename T>
  __device__ Fragment rounded(int strip, int slice) const {
    const Floats<4>& low = blocks[strip][2 * slice];
    const Floats<4>& high = blocks[strip][2 * slice + 1];
    return {pack<T>(low[0], low[1]), pack<T>(low[2], low[3]), pack<T>(high[0], high[1]), pack<T>(high[2], high[3])};
  }
};

/// Among the warp's, a lane's row r and column c are a constant away from its first.
__device__ inline int first_row() { return lane() / 4; }
__device__ inline int first_column() { return lane() % 4 * 2; }
constexpr int row_offset(int r) { return 8 * r; }
constexpr int column_offset(int c) { return c / 2 * 8 + c % 2; }

/// Each run of a row's chunks is swizzled, so that neither a run nor a chunk of 8 neighbouring rows has a bank twice.
template <int kRows, int kDim>
class alignas(kBankBytes) Tile {
 public:
  /// All threads start to copy the vectors from token `first` on. What the head lacks becomes 0.
  __device__ void start_copy(const Head& head, int first) {
    constexpr int kRowsAtOnce = kThreads / kRun;
    static_assert(kRows % kRowsAtOnce == 0);
    const int row = static_cast<int>(threadIdx.x / kRun);
    const int chunk = static_cast<int>(threadIdx.x % kRun);
    const uint32_t target = shared_address(chunks_) + index(row, chunk) * sizeof(Chunk);
    const Chunk* source = head[first + row] + chunk;
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsAtOnce, source += kRowsAtOnce * head.stride) {
#pragma unroll
      for (int along = 0; along < kChunks; along += kRun) {
        copy_async(target + (down * kChunks + along) * sizeof(Chunk), source + along,
                   first + row < head.length - down && chunk + along < head.chunks);
      }
    }
  }

  /// `strip` is counted from the warp's first.
  __device__ Fragment left(int first_strip, int strip, int slice) const {
    return load_matrices(address(strip, slice, first_strip * kSide + lane() % 16, lane() / 16));
  }
  /// Two B operands, for the dot products with the strip's upper and lower rows.
  __device__ Fragment right_by_rows(int strip, int slice) const {
    return load_matrices(address(strip, slice, lane() / 16 * 8 + lane() % 8, lane() / 8 % 2));
  }
  /// Two B operands, for the weighted sums of the slice's first and last columns.
  __device__ Fragment right_by_columns(int strip, int slice, int first_chunk) const {
    return load_transposed(address(strip, slice, lane() % 16, first_chunk + lane() / 16));
  }

  /// A warp writes its sums to one part of the columns of the tokens from `first` on. They pass through a place that no
  /// other warp uses, so that they leave in whole chunks.
  template <typename T, int kStrips, int kWidth>
  __device__ void write_through(int first_strip, int part, Accumulators<kStrips, kWidth>& sums, const Head& head,
                                int first) {
    constexpr int kOwnChunks = kWidth / kChunkElements;
    const int first_chunk = part * kOwnChunks;
    Chunk* staged = chunks_ + first_strip * kSide * kChunks + first_chunk;
    if constexpr (kWidth < kDim) __syncthreads();  // the other parts' warps read the same strips
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 2 * kStrips; ++r) {
#pragma unroll
      for (int chunk = 0; chunk < kOwnChunks; ++chunk) {
        auto* pairs = reinterpret_cast<uint32_t*>(staged + row_offset(r) * kChunks + index(first_row(), chunk));
        pairs[lane() % 4] = pack<T>(sums(r, 2 * chunk), sums(r, 2 * chunk + 1));
      }
    }
    __syncwarp();
#pragma unroll
    for (int down = 0; down < kStrips * kSide; down += kWarp / kRun) {
#pragma unroll
      for (int along = 0; along < kOwnChunks; along += kRun) {
        const int row = down + lane() / kRun;
        const int chunk = along + lane() % kRun;
        if (first + row >= head.length || first_chunk + chunk >= head.chunks) continue;
        head[first + row][first_chunk + chunk] = staged[index(row, chunk)];
      }
    }
  }

 private:
  static constexpr int kChunks = kDim / kChunkElements;
  static constexpr int kRun = kChunks % 8 == 0 ? 8 : 4;
  static_assert(kChunks % kRun == 0);

  __device__ static uint32_t index(uint32_t row, uint32_t chunk) {
    return row * kChunks + (chunk ^ row % 8 / (8 / kRun));
  }

  /// Of a lane's row and chunk, moved by some strips and slices. In this form one register serves them all.
  __device__ uint32_t address(int strip, int slice, int row, int chunk) const {
    constexpr uint32_t kBytes = sizeof(Chunk);
    const uint32_t of_lane = shared_address(chunks_) + index(row, chunk) * kBytes;
    return (of_lane ^ 2 * slice % kRun * kBytes) + (strip * kSide * kChunks + 2 * slice / kRun * kRun) * kBytes;
  }

  Chunk chunks_[kRows * kChunks];
};

/// To one slice of the sums. The more strips share a B operand, the less is read from shared memory.
template <typename T, int kStrips, int kWidth>
__device__ void mma_slice(Accumulators<kStrips, kWidth>& sums, int slice, const Fragment (&left)[kStrips],
                          const Fragment& right) {
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    multiply_add<T>(sums.blocks[strip][2 * slice], left[strip], right[0], right[1]);
    multiply_add<T>(sums.blocks[strip][2 * slice + 1], left[strip], right[2], right[3]);
  }
}

/// The vectors that a warp owns, in a tile of kRows that has landed.
template <typename T, Tiling kTiling, int kRows>
class OwnVectors {
 public:
  __device__ OwnVectors(const Tile<kRows, kTiling.dim>& tile, int first_strip)
      : tile_(tile), first_strip_(first_strip) {
#pragma unroll
    for (int slice = 0; slice < kTiling.held; ++slice) {
#pragma unroll
      for (int strip = 0; strip < kTiling.strips; ++strip) held_[slice][strip] = tile.left(first_strip, strip, slice);
    }
  }

  /// these · othersᵀ
  __device__ Accumulators<kTiling.strips, kTiling.step> dots(const Tile<kTiling.step, kTiling.dim>& others) const {
    Accumulators<kTiling.strips, kTiling.step> result = {};
#pragma unroll
    for (int slice = 0; slice < kTiling.dim / kSide; ++slice) {
      Fragment left[kTiling.strips];
#pragma unroll
      for (int strip = 0; strip < kTiling.strips; ++strip) {
        left[strip] = slice < kTiling.held ? held_[slice][strip] : tile_.left(first_strip_, strip, slice);
      }
#pragma unroll
      for (int n = 0; n < kTiling.step / kSide; ++n) mma_slice<T>(result, n, left, others.right_by_rows(n, slice));
    }
    return result;
  }

 private:
  const Tile<kRows, kTiling.dim>& tile_;
  int first_strip_;
  Fragment held_[std::max(kTiling.held, 1)][kTiling.strips];
};

/// sums += weights · one part of the vectors' columns
template <typename T, int kStrips, int kWidth, int kStep, int kDim>
__device__ void mix(Accumulators<kStrips, kWidth>& sums, const Accumulators<kStrips, kStep>& weights,
                    const Tile<kStep, kDim>& vectors, int part) {
#pragma unroll
  for (int k = 0; k < kStep / kSide; ++k) {
    Fragment left[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) left[strip] = weights.template rounded<T>(strip, k);
#pragma unroll
    for (int slice = 0; slice < kWidth / kSide; ++slice) {
      mma_slice<T>(sums, slice, left, vectors.right_by_columns(k, slice, part * kWidth / kChunkElements));
    }
  }
}

}  // namespace whelp::cuda::mma
