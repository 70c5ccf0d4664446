#pragma once

#include "backends/cuda/mma/attention_problem.cuh"

// What the two kernels that own queries have in common: the walk over the keys, and the masks.

namespace whelp::cuda::mma {

/// A block's tile of queries of one head, as one of its warps sees it.
template <Tiling kTiling>
struct QueryBlock {
  static constexpr int kWarpRows = kTiling.strips * kSide;
  static constexpr int kRows = kWarps / kTiling.parts * kWarpRows;
  static constexpr int kLaneRows = 2 * kTiling.strips;
  using OwnTile = Tile<kRows, kTiling.dim>;
  using StepTile = Tile<kTiling.step, kTiling.dim>;
  using Scores = Accumulators<kTiling.strips, kTiling.step>;
  using Sums = Accumulators<kTiling.strips, kTiling.part_columns()>;

  const Problem& p;
  Place place{p, p.attention.heads};
  int sequence = place.sequence, head = place.head, kv_head = head / p.attention.group;
  /// The block's first query. The last tile comes first.
  int first = ((p.length - 1) / kRows - place.tile) * kRows;
  /// The warp's, in the tile and in the sequence.
  int own_strip = warp() / kTiling.parts * kTiling.strips;
  int own_first = first + own_strip * kSide;
  int part = warp() % kTiling.parts;
  /// The walk goes back from the diagonal, so its first copy need not wait for the positions.
  int start = (min(first + kRows, p.length) - 1) / kTiling.step * kTiling.step;

  /// Of the lane's queries; then the extremes of the warp's, and the lowest of the block's.
  int first_keys[kLaneRows];
  int lowest, highest, block_lowest;

  __device__ explicit QueryBlock(const Problem& p) : p(p) {}

  __device__ int query(int r) const { return own_first + first_row() + row_offset(r); }

  __device__ void read_positions() {
    // All loads are under way before the first is used.
    int of_block[kRows / kWarp], of_lane[kLaneRows];
#pragma unroll
    for (int i = 0; i < kRows / kWarp; ++i) of_block[i] = p.position(sequence, first + i * kWarp + lane());
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) of_lane[r] = p.position(sequence, query(r));

    block_lowest = first;
#pragma unroll
    for (int i = 0; i < kRows / kWarp; ++i) {
      block_lowest = min(block_lowest, p.attention.first_key(first + i * kWarp + lane(), of_block[i]));
    }
    lowest = own_first;
    highest = 0;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      first_keys[r] = p.attention.first_key(query(r), of_lane[r]);
      lowest = min(lowest, first_keys[r]);
      highest = max(highest, first_keys[r]);
    }
    block_lowest = __reduce_min_sync(kAllLanes, block_lowest);
    lowest = __reduce_min_sync(kAllLanes, lowest);
    highest = __reduce_max_sync(kAllLanes, highest);
  }

  /// Gives −∞ to the pairs that are not seen, in the step from `key` on.
  __device__ void mask_scores(Scores& scores, int key) const {
    if (highest <= key && key + kTiling.step - 1 <= own_first) return;
    const int lane_key = key + first_column();
    const int diagonal = query(0) - lane_key;
    scores.for_each([&](float& score, int r, int c) {
      if (column_offset(c) < first_keys[r] - lane_key || column_offset(c) - row_offset(r) > diagonal) score = -INFINITY;
    });
  }

  /// With dropout, calls `visit(element, r, whether it is kept)`.
  template <typename Visitor>
  __device__ void for_dropout_mask(Scores& scores, int key, Visitor visit) const {
    if (!p.attention.dropout.active()) return;
    const int lane_key = key + first_column();
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const DropoutRow mask = p.dropout_row(sequence, head, query(r));
#pragma unroll
      for (int c = 0; c < Scores::kColumns; ++c) visit(scores(r, c), r, mask.keeps(lane_key + column_offset(c)));
    }
  }

  /// A step has two halves, and each reads one tile while the other is copied. `open(key)` returns Scores from the
  /// early tile, which must have landed for the start, and `close(scores, key)` uses them with the late one.
  ///
  /// Every query sees a run of keys that ends at itself, so the keys that a block or a warp sees have no gaps.
  template <typename Open, typename Close>
  __device__ void walk(StepTile& early, const Head& early_head, Open open, StepTile& late, const Head& late_head,
                       Close close) const {
    for (int key = start;; key -= kTiling.step) {
      const bool sees = key < own_first + kWarpRows && key + kTiling.step > lowest;
      const bool is_last = key <= block_lowest;
      late.start_copy(late_head, key);
      Scores scores = sees ? open(key) : Scores{};
      await_tiles();
      if (!is_last) early.start_copy(early_head, key - kTiling.step);
      if (sees) close(scores, key);
      if (is_last) return;
      await_tiles();
    }
  }
};

}  // namespace whelp::cuda::mma
