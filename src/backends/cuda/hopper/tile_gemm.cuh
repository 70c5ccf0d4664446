#pragma once

#include <algorithm>

#include "backends/cuda/hopper/factors.cuh"

// The frame of all products with an epilogue. A block stays on its multiprocessor and works through tiles of 128 x 128.
// One thread copies slices of the factors into a ring of stages. Two warpgroups take the tiles in turn, so that one has
// the tensor cores while the other runs its epilogue. Two blocks make a cluster: their tiles lie one
// below the other, and each loads half of b for both. The bandwidth of shared memory holds such tiles to about 80% of
// the tensor cores, so a product with no epilogue to hide is faster in cuBLASLt.
//
// A job is a struct with a `Tiling tiling`, a `load(Loader&)` that names a tile's products in order, and a
// `finish(Worker&)` that multiplies them in the same order and stores what it makes of them.

namespace whelp::cuda::hopper {

constexpr int kStages = 5;
constexpr int kWorkers = 2;

/// The order of the tiles, counted by clusters. It runs down a panel of columns, whose part of b stays in the cache.
struct Tiling {
  explicit Tiling(const MatrixGrid& result, uint32_t panel_tiles = 32)
      : panel(panel_tiles),
        down(ceil_div(result.rows.size, kCluster * kTile)),
        across(ceil_div(result.columns, kTile)),
        heads(result.heads.size),
        count(down * across * heads * result.sequences.size) {}

  /// Of this block's tile.
  __device__ Corner operator[](uint32_t index) const {
    const uint32_t matrix = index / (down * across);
    const uint32_t within = index % (down * across);
    const uint32_t left = within / (down * panel) * panel;
    const uint32_t width = min(panel, across - left);
    const uint32_t in_panel = within - left * down;
    return {static_cast<int>((left + in_panel % width) * kTile),
            static_cast<int>((in_panel / width * kCluster + blockIdx.x % kCluster) * kTile),
            static_cast<int>(matrix % heads), static_cast<int>(matrix / heads)};
  }

  uint32_t panel, down, across, heads, count;
};

/// A block's shared memory.
struct Room {
  static constexpr int kStrips = kWorkers * kWarpgroup / kWarp;
  static constexpr int kFirstStrip = kStages * kStageBytes;
  static constexpr int kFirstBarrier = kFirstStrip + kStrips * Strip::kBytes;
  static constexpr int kBytes = kFirstBarrier + (2 * kStages + kStrips) * Barrier::kBytes;
  static_assert(kBytes <= kSharedBytes);

  __device__ static uint32_t stage(uint32_t index) { return shared_memory() + index * kStageBytes; }
  __device__ static uint32_t strip(uint32_t warp) { return shared_memory() + kFirstStrip + warp * Strip::kBytes; }
  __device__ static Barrier filled(uint32_t stage) {
    return {shared_memory() + kFirstBarrier + stage * Barrier::kBytes};
  }
  __device__ static Barrier emptied(uint32_t stage) { return filled(kStages + stage); }
  __device__ static Barrier fetched(uint32_t warp) { return filled(2 * kStages + warp); }
};

class Loader {
 public:
  template <typename Product>
  __device__ void load(const Product& factors) {
    for (int slice = 0; slice < factors.slices; ++slice, cursor_.advance()) {
      Room::emptied(cursor_.stage).wait(cursor_.parity ^ 1);
      factors.load(tile, slice, Room::stage(cursor_.stage), Room::filled(cursor_.stage));
    }
  }

  Corner tile{};

 private:
  Cursor<kStages> cursor_;
};

/// One warp of a warpgroup that multiplies.
class Worker : public Strip {
 public:
  __device__ explicit Worker(int warp) : Strip(Room::strip(warp), Room::fetched(warp)), warp_(warp) {}

  /// The sums of a tile's only product.
  template <typename Only>
  __device__ void multiply(const Only& only, Sums& sums) {
    take_turn(only.slices);
    run<true>(only, sums);
  }

  /// `keep` takes what it needs of the first product's sums, and the tensor cores wait for it.
  template <typename First, typename Second, typename Keep>
  __device__ void multiply(const First& first, Keep keep, const Second& second, Sums& sums) {
    take_turn(first.slices + second.slices);
    run<false>(first, sums);
    keep();
    run<true>(second, sums);
  }

  template <typename Job>
  __device__ void work_through(const Job& job) {
    const uint32_t clusters = gridDim.x / kCluster;
    for (uint32_t index = blockIdx.x / kCluster + group() * clusters; index < job.tiling.count;
         index += kWorkers * clusters) {
      follows_ = index >= clusters;
      is_followed_ = index + clusters < job.tiling.count;
      corner = job.tiling[index];
      corner.row += warp_ % 4 * kStripRows;
      job.finish(*this);
    }
    drain();
  }

 private:
  [[nodiscard]] __device__ int group() const { return warp_ / 4; }
  [[nodiscard]] __device__ static Meeting turn_of(int group) { return {1 + group, kWorkers * kWarpgroup}; }

  __device__ void take_turn(int slices_of_a_tile) {
    if (!follows_) return;
    cursor_.skip(slices_of_a_tile);
    turn_of(group()).wait();
  }

  __device__ static void release(uint32_t stage) {
    if (lane() < kCluster) Room::emptied(stage).arrive_at(lane());
  }

  template <bool kEndsTurn, typename Product>
  __device__ void run(const Product& factors, Sums& sums) {
    multiply_slice<Product>(sums, false);
    for (int slice = 1; slice < factors.slices; ++slice) {
      const uint32_t previous = cursor_.stage;
      cursor_.advance();
      multiply_slice<Product>(sums, true);
      wait_for_products<1>();
      release(previous);
    }
    if (kEndsTurn && is_followed_) turn_of(1 - group()).arrive();
    wait_for_products<0>();
    release(cursor_.stage);
    cursor_.advance();
    pin(sums.halves[0]);
    pin(sums.halves[1]);
  }

  template <typename Product>
  __device__ void multiply_slice(Sums& sums, bool add) const {
    Room::filled(cursor_.stage).wait(cursor_.parity);
    Product::multiply(Room::stage(cursor_.stage), sums, add);
  }

  int warp_;
  Cursor<kStages> cursor_;
  /// Whether the other warpgroup has a tile before this one, and after it.
  bool follows_ = false;
  bool is_followed_ = false;
};

template <typename Job>
__global__ __cluster_dims__(kCluster)
    __launch_bounds__((kWorkers + 1) * kWarpgroup, 1) void tile_kernel(const __grid_constant__ Job job) {
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      Room::filled(stage).init(1);
      Room::emptied(stage).init(kCluster * kWarpgroup / kWarp);
    }
    for (int warp = 0; warp < Room::kStrips; ++warp) Room::fetched(warp).init(1);
    publish_barriers();
  }
  sync_cluster();
  // No block leaves while another may still write to it.
  if (const int warp = warp_in_block(); warp < Room::kStrips) {
    claim_registers<240>();
    Worker(warp).work_through(job);
    sync_cluster();
  } else {
    give_up_registers<24>();
    if (warp == Room::kStrips && is_elected()) {
      Loader loader;
      for (uint32_t index = blockIdx.x / kCluster; index < job.tiling.count; index += gridDim.x / kCluster) {
        loader.tile = job.tiling[index];
        job.load(loader);
      }
    }
    sync_cluster();
  }
}

template <typename Job>
Launch over_tiles(const Job& job) {
  constexpr int kThreads = (kWorkers + 1) * kWarpgroup;
  check(cudaFuncSetAttribute(tile_kernel<Job>, cudaFuncAttributeMaxDynamicSharedMemorySize, Room::kBytes),
        "reserving shared memory");
  const cudaLaunchConfig_t one_cluster{.gridDim = kCluster, .blockDim = kThreads, .dynamicSmemBytes = Room::kBytes};
  int resident = 0;
  check(cudaOccupancyMaxActiveClusters(&resident, tile_kernel<Job>, &one_cluster), "counting clusters");
  const uint32_t clusters = std::min<uint32_t>(resident, job.tiling.count);
  return launcher(tile_kernel<Job>, {clusters * kCluster, kThreads, Room::kBytes}, job);
}

}  // namespace whelp::cuda::hopper
