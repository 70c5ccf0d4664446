#pragma once

#include "backends/cuda/hopper/attention_walk.cuh"

namespace whelp::cuda::hopper {

/// What the two passes share whose consumers own queries. A step is a tile of keys and values.
template <typename F>
struct QueryPass {
  using Owners = ByQueries;
  static constexpr bool kLastFirst = false;
  static constexpr bool kInPlace = F::kBoxes > 2;

  struct Stage {
    Tile<F> keys, values;
  };
  /// As in QueryNotes, but the sums are in the order of the rows.
  struct Notes {
    int highest;
    int first_keys[kTileRows];
    float log2_sums[kTileRows];
    QueryNotes::Seeds dropout[F::kDropout ? kTileRows : 1];
  };

  __device__ static void load_stage(const Problem& p, const Item& item, int step, Stage& stage, Barrier landed) {
    landed.arrive_expecting(sizeof(Stage));
    const int row = step * kTileRows;
    load_tile(stage.keys, p.qkv, {0, row, p.keys_at(item.kv_head), item.sequence}, landed);
    load_tile(stage.values, p.qkv, {0, row, p.values_at(item.kv_head), item.sequence}, landed);
  }

  /// Of a lane's two rows, until they go into the notes.
  struct Facts {
    int positions[kTileRows / kWarp];
    float log_sums[kTileRows / kWarp];
  };

  __device__ static Facts look_up(const Problem& p, const Task& task) {
    const int t = task.tile * kTileRows + lane();
    return {{p.position(task.sequence, t), p.position(task.sequence, t + kWarp)}};
  }

  /// All but the softmax, by a whole warp, into each of the copies.
  template <typename... Copies>
  __device__ static void note_masks(const Problem& p, const Task& task, const Facts& facts, Copies&... copies) {
    const int t = task.tile * kTileRows + lane();
    const int first_keys[]{p.first_key(t, facts.positions[0]), p.first_key(t + kWarp, facts.positions[1])};
#pragma unroll
    for (int i = 0; i < kTileRows / kWarp; ++i) ((copies.first_keys[i * kWarp + lane()] = first_keys[i]), ...);
    const int highest = __reduce_max_sync(kAllLanes, max(first_keys[0], first_keys[1]));
    if (lane() == 0) ((copies.highest = highest), ...);
    if constexpr (F::kDropout) {
#pragma unroll 1
      for (int row = 0; row < kTileRows; row += kWarp) {
        const DropoutRow mask = p.mask.site.row(*p.mask.key, int64_t{task.sequence} * p.length + t + row, task.head);
        ((copies.dropout[row + lane()] = {mask.offset, mask.salt}), ...);
      }
    }
  }

  const Problem& p;
  const Task& task;
  int highest_first_key;
  int first_keys[2];
  QueryNotes::Seeds seeds[2];

  __device__ QueryPass(const Problem& p, const Task& task, const Notes& notes)
      : p(p), task(task), highest_first_key(uniform(notes.highest)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first_keys[half] = notes.first_keys[own_row(half)];
      if constexpr (F::kDropout) seeds[half] = notes.dropout[own_row(half)];
    }
  }

  __device__ void prepare(const Stage&) {}

  /// Sets the scores of the keys that a query does not see to −∞.
  __device__ void mask_scores(Accumulators& scores, int step) const {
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
