#pragma once

#include "backends/cuda/hopper/attention_problem.cuh"

// Which block does what. The tiles that a pass owns of one sequence and one KV head stand in a line of places, and an
// item is as many neighbouring places as a block has consumers.
//
// Where each query sees all keys before it, an item's work is known, and blocks take the items in pairs of equal work.
// With documents or a window, a scheduler first finds each tile's reach and lines up the items, and blocks claim them
// as they become free.

namespace whelp::cuda::hopper {

struct Steps {
  int first, end;
};

/// Consumers own queries, and a step is a tile of keys. The heads of a group are neighbours, as they take the same
/// steps.
struct ByQueries {
  static constexpr int places(const Problem& p) { return p.tiles * p.group; }
  __device__ static int tile_at(const Problem& p, int place) { return p.tiles - 1 - place / p.group; }
  __device__ static int head_at(const Problem& p, int kv_head, int place) {
    return kv_head * p.group + place % p.group;
  }
  __device__ static Steps steps_of(const Problem& p, int sequence, int tile) {
    return {p.is_ragged() ? __ldcg(&p.schedule.reach[sequence * p.tiles + tile]) : 0, tile + 1};
  }
  /// By each of a tile's scanners.
  __device__ static void note_reach(int* reach, int tile, int first_key_tile, int /*scanner*/, int /*scanners*/) {
    reach[tile] = first_key_tile;
  }
};

/// Consumers own keys, and a step is a tile of queries of one head. The heads of a group take turns. Steps go from the
/// last tile to the diagonal, so that the items of a document read the same tile at about the same time.
struct ByKeys {
  static constexpr int places(const Problem& p) { return p.tiles; }
  __device__ static int tile_at(const Problem&, int place) { return place; }
  __device__ static int head_at(const Problem&, int kv_head, int /*place*/) { return kv_head; }
  __device__ static Steps steps_of(const Problem& p, int sequence, int tile) {
    const int last = p.is_ragged() ? __ldcg(&p.schedule.reach[sequence * p.tiles + tile]) : p.tiles - 1;
    return {(p.tiles - 1 - last) * p.group, (p.tiles - tile) * p.group};
  }
  __device__ static int tile_of_step(const Problem& p, int step) { return p.tiles - 1 - step / p.group; }
  __device__ static void note_reach(int* reach, int tile, int first_key_tile, int scanner, int scanners) {
    for (int seen = first_key_tile + scanner; seen <= tile; seen += scanners) atomicMax(&reach[seen], tile);
  }
};

/// It has the places rank · consumers and on, which between them take these steps.
struct alignas(16) Item {
  static constexpr int kNone = -1;

  int sequence, kv_head, rank;
  /// The consumers take its places in the opposite order, which evens out their work.
  int mirrored;
  Steps steps;
};

template <typename Owners, int kConsumers>
struct Order {
  static constexpr int ranks(const Problem& p) { return (Owners::places(p) + kConsumers - 1) / kConsumers; }
  static constexpr int pairs_per_head(const Problem& p) { return (ranks(p) + 1) / 2; }
  /// How many blocks could have work.
  static constexpr int shares(const Problem& p) {
    return p.sequences * p.kv_heads * (p.is_ragged() ? ranks(p) : pairs_per_head(p));
  }

  __device__ static Steps steps_of(const Problem& p, int sequence, int rank) {
    Steps all{INT_MAX, 0};
#pragma unroll
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const int place = min(rank * kConsumers + consumer, Owners::places(p) - 1);
      const Steps own = Owners::steps_of(p, sequence, Owners::tile_at(p, place));
      all = {min(all.first, own.first), max(all.end, own.end)};
    }
    return all;
  }

  /// By a whole warp: this block's next item.
  __device__ static Item next(const Problem& p, int& turn, bool last_first) {
    Item item = p.is_ragged() ? claimed(p, turn) : paired(p, turn, last_first);
    ++turn;
    if (item.sequence != Item::kNone) item.steps = steps_of(p, item.sequence, item.rank);
    return item;
  }

 private:
  /// The heaviest of a head goes with the lightest. Neighbouring blocks take the same head, and find each other's loads
  /// in the L2 cache.
  __device__ static Item paired(const Problem& p, int& turn, bool last_first) {
    const int share = static_cast<int>(blockIdx.x + turn / 2 * gridDim.x);
    if (share >= shares(p)) return {Item::kNone};
    const int pair = last_first ? shares(p) - 1 - share : share;
    const int head = pair / pairs_per_head(p);
    const int heavy = pair % pairs_per_head(p);
    const int light = ranks(p) - 1 - heavy;
    if (heavy == light) ++turn;
    return {head / p.kv_heads, head % p.kv_heads, turn % 2 == 0 ? heavy : light};
  }

  /// A block asks for its first two items at once, so those go there and back.
  __device__ static Item claimed(const Problem& p, int turn) {
    const auto blocks = static_cast<int>(gridDim.x);
    int ticket = turn == 0 ? static_cast<int>(blockIdx.x) : 2 * blocks - 1 - static_cast<int>(blockIdx.x);
    if (turn >= 2 && lane() == 0) ticket = 2 * blocks + atomicAdd(p.schedule.tickets, 1);
    ticket = __shfl_sync(kAllLanes, ticket, 0);
    if (ticket >= shares(p)) return {Item::kNone};
    const int entry = p.schedule.order[ticket / p.kv_heads];
    return {entry / ranks(p), ticket % p.kv_heads, entry % ranks(p)};
  }
};

constexpr int kSchedulerThreads = 1024;

/// Fills the schedule. It is one block, bound by the latency of memory. No result depends on the order that it makes.
///
/// Items stay about in the order of their tokens: neighbours share the L2 cache, and light ones, which memory bounds,
/// run beside heavy ones. An item moves up only as far as it must, so as not to end long after the others.
template <typename Owners, int kConsumers>
__global__ __launch_bounds__(kSchedulerThreads, 1) void scheduler_kernel(const __grid_constant__ Problem p,
                                                                         int blocks) {
  using O = Order<Owners, kConsumers>;
  constexpr int kScanners = 4;   // of a tile
  constexpr int kSpans = kWarp;  // of the pass's time
  __shared__ int span_ends[kSpans];
  const auto thread = static_cast<int>(threadIdx.x);
  const int tiles = p.sequences * p.tiles;
  if (thread == 0) *p.schedule.tickets = 0;
  if (thread < kSpans) span_ends[thread] = 0;
  for (int tile = thread; tile < tiles; tile += kSchedulerThreads) p.schedule.reach[tile] = 0;
  __syncthreads();

  for (int index = thread / kScanners; index < tiles; index += kSchedulerThreads / kScanners) {
    const int sequence = index / p.tiles;
    const int tile = index % p.tiles;
    int lowest = INT_MAX;
#pragma unroll
    for (int row = 0; row < kTileRows; row += kScanners) {
      const int t = min(tile * kTileRows + row + thread % kScanners, p.length - 1);
      lowest = min(lowest, p.first_key(t, p.position(sequence, t)));
    }
    const unsigned scanners = ((1U << kScanners) - 1) << (lane() / kScanners * kScanners);
    Owners::note_reach(p.schedule.reach + sequence * p.tiles, tile, __reduce_min_sync(scanners, lowest) / kTileRows,
                       thread % kScanners, kScanners);
  }
  __syncthreads();

  const int entries = p.sequences * O::ranks(p);
  const auto steps_of = [&](int entry) {
    const Steps steps = O::steps_of(p, entry / O::ranks(p), entry % O::ranks(p));
    return static_cast<float>(steps.end - steps.first);
  };
  float own_steps = 0;
  for (int entry = thread; entry < entries; entry += kSchedulerThreads) own_steps += steps_of(entry);
  const float steps_per_block = block_sum(own_steps) * static_cast<float>(p.kv_heads) / static_cast<float>(blocks);

  // Blocks claim their items ahead of time, and the items that move up delay the others.
  constexpr float kMargin = 3;
  const auto span_of = [&](int entry) {
    const float natural = static_cast<float>(entry) / static_cast<float>(entries);
    const float latest = 1 - kMargin * steps_of(entry) / steps_per_block;
    return min(static_cast<int>(__saturatef(fminf(natural, latest)) * kSpans), kSpans - 1);
  };
  for (int entry = thread; entry < entries; entry += kSchedulerThreads) atomicAdd(&span_ends[span_of(entry)], 1);
  __syncthreads();
  if (thread < kSpans) {
    int start = 0;
    for (int span = 0; span < thread; ++span) start += span_ends[span];
    __syncwarp();
    span_ends[thread] = start;
  }
  __syncthreads();
  for (int entry = thread; entry < entries; entry += kSchedulerThreads) {
    p.schedule.order[atomicAdd(&span_ends[span_of(entry)], 1)] = entry;
  }
}

}  // namespace whelp::cuda::hopper
