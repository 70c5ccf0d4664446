#pragma once

#include "backends/cuda/mma/fragments.cuh"

// A block's GEMM on operands whose rows may lie anywhere. Slices along k pass through a ring of stages, by cp.async.

namespace whelp::cuda::mma {

constexpr int kGemmThreads = 8 * kWarp;

/// A slice of an operand in shared memory, for kCount rows or columns of the result. It has a row for each of those,
/// or if it is `kByK`, for each k. Padding keeps eight rows from sharing a bank.
template <int kCount, int kSlice, bool kByK>
struct Staged {
  static constexpr int kRows = kByK ? kSlice : kCount;
  static constexpr int kChunks = (kByK ? kCount : kSlice) / 8;
  static constexpr int kPitch = (kChunks + 1) * 16;
  static constexpr int kBytes = kRows * kPitch;

  /// Of 16 rows or columns of the result and 16 of k, as an MMA's A operand.
  __device__ static Fragment fragment(uint32_t stage, int first, int k) {
    const int lane = threadIdx.x % kWarp;
    return kByK ? load_transposed(stage + (k + lane % 8 + lane / 16 * 8) * kPitch + (first + lane / 8 % 2 * 8) * 2)
                : load_matrices(stage + (first + lane % 16) * kPitch + (k + lane / 16 * 8) * 2);
  }

  /// The rows of which this thread moves a chunk of 8 elements.
  template <typename Element>
  class Sources {
   public:
    /// Past `count` rows, there are zeros.
    template <typename RowAt>
    __device__ Sources(int count, RowAt row_at) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) rows_[i] = row(i) < min(count, kRows) ? row_at(row(i)) : nullptr;
    }

    /// visit(target, source), where the source is null for zeros.
    template <typename Visit>
    __device__ void for_each(uint32_t stage, int first_column, int columns, Visit visit) const {
      const int chunk = threadIdx.x % kChunks;
      const int column = first_column + chunk * 8;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (kRows < kStep && row(i) >= kRows) continue;
        visit(stage + row(i) * kPitch + chunk * 16, rows_[i] && column < columns ? rows_[i] + column : nullptr);
      }
    }

    __device__ void copy(uint32_t stage, int first_column, int columns) const {
      for_each(stage, first_column, columns,
               [](uint32_t target, const Element* source) { copy_async(target, source, source != nullptr); });
    }

   private:
    static constexpr int kStep = kGemmThreads / kChunks;
    static constexpr int kOwn = (kRows + kStep - 1) / kStep;

    __device__ static int row(int i) { return threadIdx.x / kChunks + i * kStep; }

    const Element* rows_[kOwn];
  };
};

/// For large matrices: bound by the tensor cores.
struct WideTile {
  static constexpr int kColumns = 128, kSlice = 32, kWarpsAcross = 4, kStages = 4, kResidentBlocks = 2;
};

/// For LoRA's: bound by reading the other operand.
struct ThinTile {
  static constexpr int kColumns = 16, kSlice = 64, kWarpsAcross = 1, kStages = 3, kResidentBlocks = 3;
};

template <typename T, typename Tile, bool kAByK, bool kBByK>
class BlockGemm {
 public:
  static constexpr int kRows = 128;
  using A = Staged<kRows, Tile::kSlice, kAByK>;
  using B = Staged<Tile::kColumns, Tile::kSlice, kBByK>;
  static constexpr int kSharedBytes = Tile::kStages * (A::kBytes + B::kBytes);

  /// Adds a product. stage(first k, a's stage, b's stage) starts to copy a slice.
  template <typename Stage>
  __device__ void add(int length, Stage stage) {
    const int slices = (length + Tile::kSlice - 1) / Tile::kSlice;
    const auto start = [&](int slice) {
      if (slice < slices) stage(slice * Tile::kSlice, a_stage(slice), a_stage(slice) + A::kBytes);
      commit_copies();
    };
#pragma unroll 1
    for (int slice = 0; slice < Tile::kStages - 1; ++slice) start(slice);
    for (int slice = 0; slice < slices; ++slice) {
      await_copies<Tile::kStages - 2>();
      __syncthreads();
      start(slice + Tile::kStages - 1);
      multiply(a_stage(slice), a_stage(slice) + A::kBytes);
    }
    __syncthreads();
  }

  /// visit(row, column, its sum, that of the next column), for those within the bounds.
  template <typename Visit>
  __device__ void for_each_pair(int rows, int columns, Visit visit) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kAcross; ++j) {
        const int row = top() + 8 * i + lane / 4;
        const int column = left() + 8 * j + lane % 4 * 2;
        Floats<4>& own = sums_[i / 2][j];
        if (row < rows && column < columns) visit(row, column, own[i % 2 * 2], own[i % 2 * 2 + 1]);
      }
    }
  }

 private:
  /// A warp's part of the tile, in squares of 16.
  static constexpr int kDown = kRows / 16 / (kGemmThreads / kWarp / Tile::kWarpsAcross);
  static constexpr int kAcross = Tile::kColumns / 16 / Tile::kWarpsAcross;

  __device__ static int top() { return threadIdx.x / kWarp / Tile::kWarpsAcross * kDown * 16; }
  __device__ static int left() { return threadIdx.x / kWarp % Tile::kWarpsAcross * kAcross * 16; }

  __device__ static uint32_t a_stage(uint32_t slice) {
    extern __shared__ uint4 stages[];  // NOLINT(*-non-const-global-variables)
    return shared_address(stages) + slice % Tile::kStages * (A::kBytes + B::kBytes);
  }

  __device__ void multiply(uint32_t a, uint32_t b) {
#pragma unroll
    for (int k = 0; k < Tile::kSlice; k += 16) {
      Fragment right[kAcross];
#pragma unroll
      for (int j = 0; j < kAcross; ++j) right[j] = B::fragment(b, left() + 16 * j, k);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        const Fragment own = A::fragment(a, top() + 16 * i, k);
#pragma unroll
        for (int j = 0; j < 2 * kAcross; ++j) {
          multiply_add<T>(sums_[i][j], own, right[j / 2][j % 2], right[j / 2][j % 2 + 2]);
        }
      }
    }
  }

  Floats<4> sums_[kDown][2 * kAcross] = {};
};

}  // namespace whelp::cuda::mma
