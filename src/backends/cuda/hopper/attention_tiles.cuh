#pragma once

#include "backends/cuda/hopper/wgmma.cuh"

// What the attention kernels do with a tile: 64 tokens of one head, in boxes of 64 columns. TMA fills the
// columns past a head's end with zeros.

namespace whelp::cuda::hopper {

constexpr int kTileRows = 64;
constexpr int kBoxColumns = 64;
constexpr int kWarpRows = 16;
constexpr float kLog2E = 1.4426950409F;

/// What a kernel is compiled for.
template <typename T, int kBoxCount, bool kDrops = false>
struct Format {
  using Element = T;
  static constexpr int kBoxes = kBoxCount;
  static constexpr bool kDropout = kDrops;
};

struct alignas(kAtomBytes) Box {
  uint16_t elements[kTileRows][kBoxColumns];
};

template <typename F>
struct Tile {
  Box boxes[F::kBoxes];
};

/// A thread's share of 64 × 64 numbers: as the A operand of an MMA, and as its accumulators.
constexpr int kMmaSteps = 4;
constexpr int kSums = 32;
using AOperand = Fragments[kMmaSteps];
using Accumulators = float[kSums];

/// And of the sums for a whole tile.
template <typename F>
using TileAccumulators = float[F::kBoxes * kSums];

__device__ inline uint32_t address_of(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

__device__ inline int first_row_of_warp() { return static_cast<int>(threadIdx.x % kWarpgroup / kWarp * kWarpRows); }

/// Element i of a thread's sums lies in its row half_of(i), 0 or 1, and in column first_column() + column_step(i).
constexpr int half_of(int i) { return i / 2 % 2; }
constexpr int column_step(int i) { return i / 4 * 8 + i % 2; }
__device__ inline int first_column() { return lane() % 4 * 2; }
__device__ inline int own_row(int half) { return first_row_of_warp() + half * 8 + lane() / 4; }

__device__ inline float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Of every sixteen floats in shared memory, a thread takes the four that belong to its columns. They are loaded here
/// and now, whereas the compiler would wait until they are needed.
template <int N>
__device__ void load_for_columns(float (&values)[N], const float (&source)[4 * N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(values[i]), "=f"(values[i + 1]), "=f"(values[i + 2]), "=f"(values[i + 3])
                 : "r"(address_of(&source[4 * i + 2 * first_column()]))
                 : "memory");
  }
}

/// Calls visit(address, corner) for each box of a tile whose corner is in column 0.
template <typename F, typename Visitor>
__device__ void for_each_box(const Tile<F>& tile, Corner at, Visitor visit) {
#pragma unroll
  for (int box = 0; box < F::kBoxes; ++box) {
    visit(address_of(&tile.boxes[box]), Corner{box * kBoxColumns, at.row, at.head, at.sequence});
  }
}

/// By one thread.
template <typename F>
__device__ void load_tile(Tile<F>& tile, const CUtensorMap& map, Corner at, Barrier landed) {
  for_each_box(tile, at, [&](uint32_t target, Corner corner) { load_box(target, map, corner, landed); });
}

__device__ inline void load_operand(AOperand& operand, const Box& box) {
#pragma unroll
  for (int step = 0; step < kMmaSteps; ++step) {
    operand[step] = load_fragments(address_of(&box) +
                                   swizzled(first_row_of_warp() + lane() % 16, step * kStepBytes + lane() / 16 * 16));
  }
}

template <typename F>
__device__ void round_to_operand(AOperand& operand, const Accumulators& sums) {
#pragma unroll
  for (int i = 0; i < kSums; i += 2) operand[i / 8][i / 2 % 4] = packed<typename F::Element>(sums[i], sums[i + 1]);
}

__device__ inline void pin(AOperand& operand) {
#pragma unroll
  for (Fragments& fragments : operand) pin(fragments.elements);
}

/// Sixteen columns of a tile's rows, as an operand of an MMA.
template <typename F>
__device__ Descriptor step_of(const Tile<F>& tile, int step) {
  return Descriptor::of_rows(address_of(&tile)) + (step / kMmaSteps * sizeof(Box) + step % kMmaSteps * kStepBytes);
}

/// A consumer's own tile, as the A operand of its scores. It is copied to registers, or else used in place.
template <typename F, bool kInPlace>
class OwnTile {
 public:
  __device__ explicit OwnTile(const Tile<F>& tile) : tile_(tile) {
    if constexpr (!kInPlace) {
#pragma unroll
      for (int box = 0; box < F::kBoxes; ++box) load_operand(operands_[box], tile.boxes[box]);
    }
  }

  /// Starts dots = this · otherᵀ, or adds that.
  __device__ void start_dots(Accumulators& dots, const Tile<F>& other, bool add = false) const {
    using T = typename F::Element;
#pragma unroll
    for (int step = 0; step < F::kBoxes * kMmaSteps; ++step) {
      if constexpr (kInPlace) {
        multiply<T>(dots, step_of(tile_, step), step_of(other, step), add || step > 0);
      } else {
        const Fragments& own = operands_[step / kMmaSteps][step % kMmaSteps];
        multiply<false, T>(dots, own, step_of(other, step), add || step > 0);
      }
    }
  }

 private:
  const Tile<F>& tile_;
  AOperand operands_[F::kBoxes];
};

/// This thread's part of the dot products of two tiles, for each of its rows.
template <typename F>
__device__ Floats<2> row_dots(const Tile<F>& a, const Tile<F>& b) {
  Floats<2> dots = filled<2>(0);
#pragma unroll
  for (int box = 0; box < F::kBoxes; ++box) {
    AOperand left;
    AOperand right;
    load_operand(left, a.boxes[box]);
    load_operand(right, b.boxes[box]);
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const float2 first = unpacked<typename F::Element>(left[i / 4][i % 4]);
      const float2 second = unpacked<typename F::Element>(right[i / 4][i % 4]);
      dots[i % 2] = fmaf(first.x, second.x, fmaf(first.y, second.y, dots[i % 2]));
    }
  }
  return dots;
}

/// Starts sums += weights · rows, two boxes at a time.
template <typename F>
__device__ void start_mix(TileAccumulators<F>& sums, const AOperand& weights, const Tile<F>& rows) {
  using Part = float[F::kBoxes == 1 ? kSums : 2 * kSums];
#pragma unroll
  for (int box = 0; box < F::kBoxes; box += 2) {
    const Descriptor columns = Descriptor::of_columns(address_of(&rows), sizeof(Box)) + box * sizeof(Box);
#pragma unroll
    for (int step = 0; step < kMmaSteps; ++step) {
      multiply<true, typename F::Element>(reinterpret_cast<Part&>(sums[box * kSums]), weights[step],
                                          columns + step * 16 * kRowBytes, true);
    }
  }
}

}  // namespace whelp::cuda::hopper
