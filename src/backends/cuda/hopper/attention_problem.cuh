#pragma once

#include <cmath>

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
  int highest;
  alignas(16) int first_keys[kTileRows];
  Seeds dropout[kTileRows];

  __device__ void note_softmax(int row, float log2_sum, float dp_shift) {
    log2_sums[row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2] = log2_sum;
    dp_shifts[row / 2 * 4 + row % 2] = dp_shift;
    dp_shifts[row / 2 * 4 + row % 2 + 2] = dp_shift;
  }
};

/// What a pass needs in the scratch where documents or a window hide keys; see attention_order.cuh.
struct Schedule {
  /// How many items the blocks have claimed.
  int* tickets;
  /// For each tile of each sequence, the farthest tile that it sees or is seen by.
  int* reach;
  /// A head's items, as sequence · ranks + rank, in the order in which they are claimed.
  int* order;
};

struct Problem {
  /// Each moves a box of a tile.
  CUtensorMap qkv, y, dy;
  /// y or dqkv.
  uint16_t* result;
  const int32_t* positions;
  float* log_sums;
  QueryNotes* notes;
  /// Of dqkv's columns, for each warp's rows; or null.
  float* partial_sums;
  /// All null if each query sees all keys before it.
  Schedule schedule;
  Mask mask;
  /// What the mask's site would compute.
  uint32_t threshold;
  float kept_scale;
  /// 1 / √head_size, and what takes q · k to the exponent of 2.
  float score_scale, exponent_scale;
  int sequences, length, tiles, window;
  int heads, kv_heads, group, head_size, result_heads;

  [[nodiscard]] constexpr bool is_ragged() const { return schedule.order != nullptr; }

  /// Where a head of keys, and its values, are among the heads of qkv.
  [[nodiscard]] __device__ int keys_at(int kv_head) const { return heads + kv_head; }
  [[nodiscard]] __device__ int values_at(int kv_head) const { return heads + kv_heads + kv_head; }

  [[nodiscard]] __device__ float& log_sum(int sequence, int head, int t) const {
    return log_sums[(int64_t{sequence} * heads + head) * length + t];
  }
  [[nodiscard]] __device__ QueryNotes& notes_of(int sequence, int head, int tile) const {
    return notes[(int64_t{sequence} * heads + head) * tiles + tile];
  }

  /// A query past the end begins a document, and sees itself, so that its sums stay finite.
  [[nodiscard]] __device__ int position(int sequence, int t) const {
    int found = t < length ? t : 0;
    if (positions != nullptr && t < length) found = __ldg(&positions[int64_t{sequence} * length + t]);
    return found;
  }
  [[nodiscard]] __device__ int first_key(int t, int position) const {
    return is_ragged() ? op::Attention{.window = window}.first_key(t, position) : 0;
  }

  [[nodiscard]] __device__ bool keeps(QueryNotes::Seeds seeds, int key) const {
    return DropoutRow{seeds.offset, seeds.salt, threshold}.keeps(key);
  }
};

/// Of all sequences.
inline int64_t count_tiles(const op::Attention& attention, const Instruction& call) {
  return call.inputs[op::Attention::kQkv].rows() / attention.length * ceil_div(attention.length, kTileRows);
}

/// The schedule is at the start of the scratch.
inline int64_t schedule_bytes(const op::Attention& attention, const Instruction& call) {
  if (!call.inputs[op::Attention::kPositions] && !attention.has_window()) return 0;
  return round_up((1 + count_tiles(attention, call) * (1 + attention.group)) * int64_t{sizeof(int)}, 16);
}

/// The forward pass has no dy.
inline Problem problem_of(const op::Attention& attention, const Instruction& call, const Operand& y,
                          const Operand& log_sums, const Operand& dy = {}) {
  using Op = op::Attention;
  const int64_t sequences = y.rows() / attention.length;
  const int64_t head_size = HeadSizes(attention, call).head_size;
  const auto map = [&](const Operand& tensor) {
    const int64_t row = tensor.columns();
    return tensor_map({pointer(tensor),
                       tensor.dtype,
                       head_size,
                       {attention.length, row},
                       {row / head_size, head_size},
                       {sequences, attention.length * row}},
                      kTileRows);
  };
  int* scratch = pointer<int>(call.scratch);
  const float score_scale = 1 / std::sqrt(static_cast<float>(head_size));
  return {.qkv = map(call.inputs[Op::kQkv]),
          .y = map(y),
          .dy = dy ? map(dy) : CUtensorMap{},
          .result = pointer<uint16_t>(call.outputs[0]),
          .positions = pointer<int32_t>(call.inputs[Op::kPositions]),
          .log_sums = pointer<float>(log_sums),
          .schedule = schedule_bytes(attention, call) > 0
                          ? Schedule{scratch, scratch + 1, scratch + 1 + count_tiles(attention, call)}
                          : Schedule{},
          .mask = {attention.dropout, pointer<DropoutKey>(call.inputs[Op::kKey])},
          .threshold = attention.dropout.threshold(),
          .kept_scale = attention.dropout.scale(),
          .score_scale = score_scale,
          .exponent_scale = score_scale * kLog2E,
          .sequences = static_cast<int>(sequences),
          .length = static_cast<int>(attention.length),
          .tiles = static_cast<int>(ceil_div(attention.length, kTileRows)),
          .window = attention.window,
          .heads = attention.heads,
          .kv_heads = attention.heads / attention.group,
          .group = attention.group,
          .head_size = static_cast<int>(head_size),
          .result_heads = static_cast<int>(call.outputs[0].columns() / head_size)};
}

/// Calls `make<Format>()` for an instruction that takes_attention.
template <typename Make>
Launch with_format(const op::Attention& attention, const Instruction& call, Make make) {
  if (attention.dropout.active()) return make.template operator()<Format<bf16, 1, true>>();
  const auto with_boxes = [&]<typename T>() {
    const int64_t boxes = ceil_div(HeadSizes(attention, call).head_size, kBoxColumns);
    if (boxes == 1) return make.template operator()<Format<T, 1>>();
    return boxes == 2 ? make.template operator()<Format<T, 2>>() : make.template operator()<Format<T, 4>>();
  };
  return call.outputs[0].dtype == DType::bf16 ? with_boxes.template operator()<bf16>()
                                              : with_boxes.template operator()<f16>();
}

}  // namespace whelp::cuda::hopper
