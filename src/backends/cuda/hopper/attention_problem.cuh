#pragma once

#include "backends/cuda/hopper/attention_tiles.cuh"

// The argument of the attention kernels, and what they know of a query besides its vector.

namespace whelp::cuda::hopper {

/// About a tile of queries. The pass that owns queries leaves these in the scratch for the pass that owns keys, which
/// copies as much of the start as it needs.
struct alignas(16) QueryNotes {
  struct Seeds {
    uint32_t offset, salt;
  };

  /// These two are laid out for load_for_columns. The second has each query twice, as a thread's sums have each column.
  float log2_sums[kTileRows];
  /// −Σ p · dp, which is −dy · y, over dropout's scale.
  float dp_shifts[2 * kTileRows];
  /// Of the first keys.
  int lowest, highest;
  alignas(16) int first_keys[kTileRows];
  Seeds dropout[kTileRows];

  __device__ void note_softmax(int row, float log2_sum, float dp_shift) {
    log2_sums[row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2] = log2_sum;
    dp_shifts[row / 2 * 4 + row % 2] = dp_shift;
    dp_shifts[row / 2 * 4 + row % 2 + 2] = dp_shift;
  }
};

struct Problem {
  /// Loads move a tile, and stores the rows of a warp. The result is y or dqkv.
  CUtensorMap qkv, y, dy, result;
  const int32_t* positions;
  float* log_sums;
  QueryNotes* notes;
  /// Of dqkv's columns, for each warp's rows; or null.
  float* partial_sums;
  Mask mask;
  /// What the mask's site would compute.
  uint32_t threshold;
  float kept_scale;
  int sequences, length, tiles;
  int heads, key_heads, group;

  /// Where a head of keys, and its values, are among the heads of qkv.
  [[nodiscard]] __device__ int keys_at(int key_head) const { return heads + key_head; }
  [[nodiscard]] __device__ int values_at(int key_head) const { return heads + key_heads + key_head; }

  [[nodiscard]] __device__ float& log_sum(int sequence, int head, int t) const {
    return log_sums[(int64_t{sequence} * heads + head) * length + t];
  }
  [[nodiscard]] __device__ QueryNotes& notes_of(int sequence, int head, int tile) const {
    return notes[(int64_t{sequence} * heads + head) * tiles + tile];
  }

  /// A query past the end sees at least itself, so that its sums stay finite.
  [[nodiscard]] __device__ int first_key(int sequence, int t) const {
    if (positions == nullptr) return 0;
    return t < length ? t - min(max(positions[int64_t{sequence} * length + t], 0), t) : t;
  }

  [[nodiscard]] __device__ bool keeps(QueryNotes::Seeds seeds, int key) const {
    return DropoutRow{seeds.offset, seeds.salt, threshold}.keeps(key);
  }
};

/// Those that a direction lacks are null.
struct Tensors {
  bf16* qkv;
  const int32_t* positions;
  const DropoutKey* key;
  bf16* y;
  float* log_sums;
  bf16* dy;
  bf16* dqkv;
  QueryNotes* notes;
  float* partial_sums;
};

inline Problem problem_of(const op::Attention& attention, int64_t sequences, const Tensors& tensors) {
  const int key_heads = attention.heads / attention.group;
  const int all_heads = attention.heads + 2 * key_heads;
  const auto map = [&](bf16* start, int64_t heads, int box_rows) {
    const int64_t row = heads * kHeadSize;
    return tensor_map({start,
                       DType::bf16,
                       kHeadSize,
                       {attention.length, row},
                       {heads, kHeadSize},
                       {sequences, attention.length * row}},
                      box_rows);
  };
  const bool backward = tensors.dy != nullptr;
  return {.qkv = map(tensors.qkv, all_heads, kTileRows),
          .y = map(tensors.y, attention.heads, kTileRows),
          .dy = backward ? map(tensors.dy, attention.heads, kTileRows) : CUtensorMap{},
          .result = backward ? map(tensors.dqkv, all_heads, kWarpRows) : map(tensors.y, attention.heads, kWarpRows),
          .positions = tensors.positions,
          .log_sums = tensors.log_sums,
          .notes = tensors.notes,
          .partial_sums = tensors.partial_sums,
          .mask = {attention.dropout, tensors.key},
          .threshold = attention.dropout.threshold(),
          .kept_scale = attention.dropout.scale(),
          .sequences = static_cast<int>(sequences),
          .length = static_cast<int>(attention.length),
          .tiles = static_cast<int>(ceil_div(attention.length, kTileRows)),
          .heads = attention.heads,
          .key_heads = key_heads,
          .group = attention.group};
}

}  // namespace whelp::cuda::hopper
