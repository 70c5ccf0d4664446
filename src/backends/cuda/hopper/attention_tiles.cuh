#pragma once

#include "backends/cuda/hopper/wgmma.cuh"

// What the attention kernels do with a tile: 64 tokens of one head.

namespace whelp::cuda::hopper {

constexpr int kHeadSize = 64;
constexpr int kTileRows = 64;
constexpr int kWarpRows = 16;
/// Of scores: 1 / √kHeadSize.
constexpr float kScoreScale = 0.125F;
constexpr float kLog2E = 1.4426950409F;
/// Takes q · k to the exponent of 2.
constexpr float kExponentScale = kScoreScale * kLog2E;

struct alignas(kAtomBytes) Tile {
  bf16 elements[kTileRows][kHeadSize];
};

/// A thread's share of 64 × 64 numbers: as the first side of a product, and as its sums.
constexpr int kProductSteps = 4;
constexpr int kSums = 32;
using Side = Fragments[kProductSteps];
using Sums = float[kSums];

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

/// What this lane gives to move the fragments of columns 16 · step and on.
__device__ inline uint32_t fragments_address(const Tile& tile, int step) {
  return address_of(&tile) + swizzled(first_row_of_warp() + lane() % 16, step * kStepBytes + lane() / 16 * 16);
}

__device__ inline void load_side(Side& side, const Tile& tile) {
#pragma unroll
  for (int step = 0; step < kProductSteps; ++step) side[step] = load_fragments(fragments_address(tile, step));
}

__device__ inline void round_to_side(Side& side, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < kSums; i += 2) side[i / 8][i / 2 % 4] = packed(sums[i], sums[i + 1]);
}

__device__ inline void pin(Side& side) {
#pragma unroll
  for (Fragments& fragments : side) pin(fragments.elements);
}

/// Starts dots = a · bᵀ, or adds that.
__device__ inline void start_dots(Sums& dots, const Side& a, const Tile& b, bool add = false) {
  const Descriptor rows = Descriptor::of_rows(address_of(&b));
#pragma unroll
  for (int step = 0; step < kProductSteps; ++step) multiply(dots, a[step], rows + step * kStepBytes, add || step > 0);
}

/// Starts sums += weights · rows.
__device__ inline void start_mix(Sums& sums, const Side& weights, const Tile& rows) {
  const Descriptor columns = Descriptor::of_columns(address_of(&rows));
#pragma unroll
  for (int step = 0; step < kProductSteps; ++step)
    multiply<true>(sums, weights[step], columns + step * 16 * kRowBytes, true);
}

/// Multiplies each of the thread's two rows by its factor. The copy engine must have done reading the tile.
__device__ inline void round_to_tile(Tile& tile, Sums& sums, Floats<2> factors) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] *= factors[half_of(i)];
  Side rounded;
  round_to_side(rounded, sums);
#pragma unroll
  for (int step = 0; step < kProductSteps; ++step) store_fragments(fragments_address(tile, step), rounded[step]);
}

/// Each warp sends off the rows that it has written, and waits for no other.
template <int N>
__device__ void store_tiles(const CUtensorMap& map, const Tile (&tiles)[N], const Corner (&corners)[N]) {
  const int first_row = warp_in_block() % 4 * kWarpRows;
  publish_shared();
  __syncwarp();
  if (!is_elected()) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    Corner at = corners[i];
    at.row += first_row;
    store_box(map, at, address_of(tiles[i].elements[first_row]));
  }
  commit_stores();
}

}  // namespace whelp::cuda::hopper
