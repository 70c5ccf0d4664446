#pragma once

#include "backends/cuda/hopper/attention_walk.cuh"

namespace whelp::cuda::hopper {

/// What the two passes share whose teams own queries. A step is a tile of keys and values.
template <bool kDropout, int kTeamCount>
struct QueryPass {
  static constexpr int kTeams = kTeamCount;

  struct Stage {
    Tile keys, values;
  };
  using Staging = Tile[1];

  static constexpr int heads(const Problem& p) { return p.heads; }
  __device__ static int tile_at(const Problem& p, int place) { return p.tiles - 1 - place; }

  /// By a whole warp.
  __device__ static Steps steps_of(const Problem& p, const Item& item) {
    const int last_tile = tile_at(p, item.rank * kTeams);
    int lowest = 0;
    if (p.positions != nullptr) {
      const int end = (last_tile + 1) * kTileRows;
      lowest = end;
#pragma unroll
      for (int i = 1; i <= kTeams * kTileRows / kWarp; ++i) {
        const int t = end - i * kWarp + lane();
        if (t >= 0) lowest = min(lowest, p.first_key(item.sequence, t));
      }
      lowest = __reduce_min_sync(kAllLanes, lowest);
    }
    return {lowest / kTileRows, last_tile + 1};
  }
  __device__ static Steps steps_of(const Problem&, int tile, Steps all) { return {all.first, tile + 1}; }

  __device__ static void load_stage(const Problem& p, const Item& item, int step, Stage& stage, Barrier landed) {
    const int key_head = item.head / p.group;
    landed.arrive_expecting(sizeof(Stage));
    const int row = step * kTileRows;
    load_box(address_of(&stage.keys), p.qkv, {0, row, p.keys_at(key_head), item.sequence}, landed);
    load_box(address_of(&stage.values), p.qkv, {0, row, p.values_at(key_head), item.sequence}, landed);
  }

  /// All but the softmax, by a whole warp, into each of the copies.
  template <typename... Notes>
  __device__ static void note_masks(const Problem& p, const Task& task, Notes&... copies) {
    int lowest = p.length;
    int highest = 0;
#pragma unroll 1
    for (int row = lane(); row < kTileRows; row += kWarp) {
      const int t = task.tile * kTileRows + row;
      const int first_key = p.first_key(task.sequence, t);
      lowest = min(lowest, first_key);
      highest = max(highest, first_key);
      ((copies.first_keys[row] = first_key), ...);
      if constexpr (kDropout) {
        const DropoutRow mask = p.mask.site.row(*p.mask.key, int64_t{task.sequence} * p.length + t, task.head);
        ((copies.dropout[row] = {mask.offset, mask.salt}), ...);
      }
    }
    lowest = __reduce_min_sync(kAllLanes, lowest);
    highest = __reduce_max_sync(kAllLanes, highest);
    if (lane() == 0) ((copies.lowest = lowest, copies.highest = highest), ...);
  }

  const Problem& p;
  const Task& task;
  int highest_first_key;
  int first_keys[2];
  QueryNotes::Seeds seeds[2];

  __device__ QueryPass(const Problem& p, const Task& task, const QueryNotes& notes)
      : p(p), task(task), highest_first_key(uniform(notes.highest)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first_keys[half] = notes.first_keys[own_row(half)];
      if constexpr (kDropout) seeds[half] = notes.dropout[own_row(half)];
    }
  }

  __device__ void prepare(const Stage&) {}

  /// Sets the scores of the keys that a query does not see to −∞.
  __device__ void hide(Sums& scores, int step) const {
    if (step == task.tile) {
      const int last = own_row(0) - first_column();
#pragma unroll
      for (int i = 0; i < kSums; ++i) scores[i] = column_step(i) - 8 * half_of(i) > last ? -INFINITY : scores[i];
    }
    if (step * kTileRows < highest_first_key) {
      const int key = step * kTileRows + first_column();
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        scores[i] = column_step(i) < first_keys[half_of(i)] - key ? -INFINITY : scores[i];
      }
    }
  }

  /// Whether dropout keeps element i of a step's scores.
  [[nodiscard]] __device__ bool keeps(int step, int i) const {
    return p.keeps(seeds[half_of(i)], step * kTileRows + first_column() + column_step(i));
  }
};

}  // namespace whelp::cuda::hopper
