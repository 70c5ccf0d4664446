#pragma once

#include <algorithm>

#include "backends/cuda/hopper/mainloop.cuh"

// The frame of all GEMMs with an epilogue: persistent, warp-specialized and ping-pong. A block works through tiles of
// 128 x 128. One producer thread copies k-slices of the operands into a ring of stages. Two consumer warpgroups take
// the tiles in turn, so that one has the tensor cores while the other runs its epilogue. Two blocks make a cluster:
// their tiles lie one below the other, and each loads half of b for both. The bandwidth of shared memory holds such
// tiles to about 80% of the tensor cores, so a GEMM with no epilogue to hide is faster in cuBLASLt.
//
// A job is a struct with a `Tiling tiling`, a `load(Producer&)` that names a tile's GEMMs in order, and a
// `finish(Consumer&)` that multiplies them in the same order and stores what it makes of them.

namespace whelp::cuda::hopper {

constexpr int kStages = 5;
constexpr int kConsumers = 2;

/// The rasterization order of the tiles, counted by clusters. It runs down a panel of columns, whose part of b stays in
/// the cache.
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
struct SharedLayout {
  static constexpr int kStrips = kConsumers * kWarpgroup / kWarp;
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

class Producer {
 public:
  template <typename Gemm>
  __device__ void load(const Gemm& mainloop) {
    for (int slice = 0; slice < mainloop.slices; ++slice, pipeline_.advance()) {
      SharedLayout::emptied(pipeline_.stage).wait(pipeline_.parity ^ 1);
      mainloop.load(tile, slice, SharedLayout::stage(pipeline_.stage), SharedLayout::filled(pipeline_.stage));
    }
  }

  Corner tile{};

 private:
  PipelineState<kStages> pipeline_;
};

/// One warp of a warpgroup that multiplies.
class Consumer : public Strip {
 public:
  __device__ explicit Consumer(int warp) : Strip(SharedLayout::strip(warp), SharedLayout::fetched(warp)), warp_(warp) {}

  /// The sums of a tile's only GEMM.
  template <typename Only>
  __device__ void multiply(const Only& only, Accumulators& sums) {
    take_turn(only.slices);
    run<true>(only, sums);
  }

  /// `keep` takes what it needs of the first GEMM's sums, and the tensor cores wait for it.
  template <typename First, typename Second, typename Keep>
  __device__ void multiply(const First& first, Keep keep, const Second& second, Accumulators& sums) {
    take_turn(first.slices + second.slices);
    run<false>(first, sums);
    keep();
    run<true>(second, sums);
  }

  template <typename Job>
  __device__ void work_through(const Job& job) {
    const uint32_t clusters = gridDim.x / kCluster;
    for (uint32_t index = blockIdx.x / kCluster + group() * clusters; index < job.tiling.count;
         index += kConsumers * clusters) {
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
  [[nodiscard]] __device__ static NamedBarrier turn_of(int group) { return {1 + group, kConsumers * kWarpgroup}; }

  __device__ void take_turn(int slices_of_a_tile) {
    if (!follows_) return;
    pipeline_.skip(slices_of_a_tile);
    turn_of(group()).wait();
  }

  __device__ static void release(uint32_t stage) {
    if (lane() < kCluster) SharedLayout::emptied(stage).arrive_at(lane());
  }

  template <bool kEndsTurn, typename Gemm>
  __device__ void run(const Gemm& mainloop, Accumulators& sums) {
    multiply_slice<Gemm>(sums, false);
    for (int slice = 1; slice < mainloop.slices; ++slice) {
      const uint32_t previous = pipeline_.stage;
      pipeline_.advance();
      multiply_slice<Gemm>(sums, true);
      wgmma_wait<1>();
      release(previous);
    }
    if (kEndsTurn && is_followed_) turn_of(1 - group()).arrive();
    wgmma_wait<0>();
    release(pipeline_.stage);
    pipeline_.advance();
    pin(sums.halves[0]);
    pin(sums.halves[1]);
  }

  template <typename Gemm>
  __device__ void multiply_slice(Accumulators& sums, bool add) const {
    SharedLayout::filled(pipeline_.stage).wait(pipeline_.parity);
    Gemm::multiply(SharedLayout::stage(pipeline_.stage), sums, add);
  }

  int warp_;
  PipelineState<kStages> pipeline_;
  /// Whether the other warpgroup has a tile before this one, and after it.
  bool follows_ = false;
  bool is_followed_ = false;
};

template <typename Job>
__global__ __cluster_dims__(kCluster)
    __launch_bounds__((kConsumers + 1) * kWarpgroup, 1) void tile_kernel(const __grid_constant__ Job job) {
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      SharedLayout::filled(stage).init(1);
      SharedLayout::emptied(stage).init(kCluster * kWarpgroup / kWarp);
    }
    for (int warp = 0; warp < SharedLayout::kStrips; ++warp) SharedLayout::fetched(warp).init(1);
    publish_barriers();
  }
  sync_cluster();
  // No block leaves while another may still write to it.
  if (const int warp = warp_in_block(); warp < SharedLayout::kStrips) {
    claim_registers<240>();
    Consumer(warp).work_through(job);
    sync_cluster();
  } else {
    give_up_registers<24>();
    if (warp == SharedLayout::kStrips && is_elected()) {
      Producer producer;
      for (uint32_t index = blockIdx.x / kCluster; index < job.tiling.count; index += gridDim.x / kCluster) {
        producer.tile = job.tiling[index];
        job.load(producer);
      }
    }
    sync_cluster();
  }
}

template <typename Job>
Launch over_tiles(const Job& job) {
  constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
  check(cudaFuncSetAttribute(tile_kernel<Job>, cudaFuncAttributeMaxDynamicSharedMemorySize, SharedLayout::kBytes),
        "reserving shared memory");
  const cudaLaunchConfig_t one_cluster{
      .gridDim = kCluster, .blockDim = kThreads, .dynamicSmemBytes = SharedLayout::kBytes};
  int resident = 0;
  check(cudaOccupancyMaxActiveClusters(&resident, tile_kernel<Job>, &one_cluster), "counting clusters");
  const uint32_t clusters = std::min<uint32_t>(resident, job.tiling.count);
  return launcher(tile_kernel<Job>, {clusters * kCluster, kThreads, SharedLayout::kBytes}, job);
}

}  // namespace whelp::cuda::hopper
