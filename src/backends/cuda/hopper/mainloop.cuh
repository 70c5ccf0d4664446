#pragma once

#include "backends/cuda/hopper/strip.cuh"

// The mainloop of a GEMM: how a k-slice of its operands gets into a stage, and how a warpgroup multiplies it there.

namespace whelp::cuda::hopper {

constexpr int kCluster = 2;

/// A stage is two boxes of a and then two of b.
constexpr int kBoxRows = kTile / 2;
constexpr int kBoxBytes = kBoxRows * kRowBytes;
constexpr int kStageBytes = 4 * kBoxBytes;

/// b is [columns, k], or [k, columns] if it is transposed.
template <bool kTransposed>
struct MulticastB {
  /// This block's box of a slice, for the whole cluster.
  __device__ void load(Corner tile, int k, uint32_t stage, Barrier filled) const {
    const int own = static_cast<int>(blockIdx.x) % kCluster;
    const int column = tile.column + own * kBoxRows;
    const Corner corner{kTransposed ? column : k, kTransposed ? k : column, tile.head, tile.sequence};
    multicast_box(stage + (2 + own) * kBoxBytes, boxes.map, boxes.at(corner), filled, (1 << kCluster) - 1);
  }

  __device__ static Descriptor step(uint32_t stage, int index) {
    return kTransposed ? Descriptor::of_columns(stage + 2 * kBoxBytes, kBoxBytes) + index * 16 * kRowBytes
                       : Descriptor::of_rows(stage + 2 * kBoxBytes) + index * kStepBytes;
  }

  Boxes boxes;
};

/// With a [rows, k] of type A.
template <typename A, bool kTransposed = false>
struct Mainloop {
  static constexpr int kSlice = kRowBytes / sizeof(A);

  Mainloop(const MatrixGrid& a_grid, const MatrixGrid& b_grid)
      : a(a_grid, kTile), b{Boxes(b_grid, kBoxRows)}, slices(static_cast<int>(ceil_div(a_grid.columns, kSlice))) {}

  __device__ void load(Corner tile, int slice, uint32_t stage, Barrier filled) const {
    filled.arrive_expecting(kStageBytes);
    load_box(stage, a.map, a.at({slice * kSlice, tile.row, tile.head, tile.sequence}), filled);
    b.load(tile, slice * kSlice, stage, filled);
  }

  /// The two halves take alternate groups of eight rows, which gives each warp 32 neighbours.
  __device__ static void multiply(uint32_t stage, Accumulators& sums, bool add) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRowBytes / kStepBytes; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Descriptor a_part = Descriptor::of_rows(stage, 2 * kAtomBytes) + (half * kAtomBytes + step * kStepBytes);
        const Descriptor b_part = MulticastB<kTransposed>::step(stage, step);
        if constexpr (std::is_same_v<A, bf16>) {
          hopper::multiply<kTransposed>(sums.halves[half], a_part, b_part, add || step > 0);
        } else {
          multiply_codes<A>(sums.halves[half], a_part, b_part, add || step > 0);
        }
      }
    }
    wgmma_commit();
  }

  Boxes a;
  MulticastB<kTransposed> b;
  int slices;
};

}  // namespace whelp::cuda::hopper
