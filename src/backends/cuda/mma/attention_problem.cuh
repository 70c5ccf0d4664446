#pragma once

#include <cmath>
#include <numbers>

#include "backends/cuda/mma/attention_tiles.cuh"

// The argument of the attention kernels, and how they share out the work.

namespace whelp::cuda::mma {

/// What the pass that owns queries leaves in the scratch about each, for the pass that owns keys.
struct alignas(sizeof(Chunk)) QueryNote {
  float log2_sum;
  /// Σ p · dp, which is dy · y.
  float mean_dp;
  int first_key;
};

struct Problem {
  op::Attention attention;
  /// Those that a direction lacks are null.
  Chunk *qkv, *y, *dy, *dqkv;
  const int32_t* positions;
  const DropoutKey* key;
  float* log_sums;
  /// Like log_sums.
  QueryNote* notes;
  /// [sequences, strips]: the first key that any query of a strip sees.
  int* lowest_keys;
  int sequences, length, strips;
  int kv_heads, head_chunks;
  /// From q · k to a score, and to its exponent of 2.
  float scale, exponent_scale;
  /// What dropout multiplies kept values by.
  float kept_scale;

  /// In qkv or dqkv.
  __device__ Head queries(Chunk* tensor, int sequence, int head) const {
    return head_in(tensor, attention.heads + 2 * kv_heads, sequence, head);
  }
  __device__ Head keys(Chunk* tensor, int sequence, int kv_head) const {
    return queries(tensor, sequence, attention.heads + kv_head);
  }
  __device__ Head values(Chunk* tensor, int sequence, int kv_head) const {
    return keys(tensor, sequence, kv_heads + kv_head);
  }
  /// In y or dy.
  __device__ Head results(Chunk* tensor, int sequence, int head) const {
    return head_in(tensor, attention.heads, sequence, head);
  }

  /// In log_sums or notes.
  __device__ int64_t query_index(int sequence, int head, int t) const {
    return (int64_t{sequence} * attention.heads + head) * length + t;
  }

  /// A query past the end is a document of its own.
  __device__ int position(int sequence, int t) const {
    int position = t < length ? t : 0;
    if (positions != nullptr && t < length) position = positions[token(sequence, t)];
    return position;
  }

  __device__ DropoutRow dropout_row(int sequence, int head, int t) const {
    return attention.dropout.row(*key, token(sequence, t), head);
  }

  __device__ int64_t token(int sequence, int t) const { return int64_t{sequence} * length + t; }

  __device__ Head head_in(Chunk* tensor, int heads, int sequence, int head) const {
    return {tensor + (token(sequence, 0) * heads + head) * head_chunks, heads * head_chunks, head_chunks, length};
  }

  /// A block for each tile of `rows` tokens of each head.
  [[nodiscard]] Geometry geometry(int heads, int rows, int shared_bytes) const {
    return {static_cast<unsigned>(ceil_div(length, rows) * sequences * heads), kThreads, shared_bytes};
  }
};

/// A block's place in Problem::geometry. Tiles change slowest, so that a kernel can have its longest walks start first.
struct Place {
  int head, sequence, tile;

  __device__ Place(const Problem& p, int heads)
      : head(static_cast<int>(blockIdx.x % heads)),
        sequence(static_cast<int>(blockIdx.x / heads % p.sequences)),
        tile(static_cast<int>(blockIdx.x / heads / p.sequences)) {}
};

/// With the inputs that both directions have.
inline Problem problem_of(const op::Attention& attention, const Instruction& call) {
  using Op = op::Attention;
  const int64_t head_size = HeadSizes(attention, call).head_size;
  const double scale = 1 / std::sqrt(static_cast<double>(head_size));
  return {.attention = attention,
          .qkv = pointer<Chunk>(call.inputs[Op::kQkv]),
          .positions = pointer<int32_t>(call.inputs[Op::kPositions]),
          .key = pointer<DropoutKey>(call.inputs[Op::kKey]),
          .sequences = static_cast<int>(call.inputs[Op::kQkv].rows() / attention.length),
          .length = static_cast<int>(attention.length),
          .strips = static_cast<int>(ceil_div(attention.length, kSide)),
          .kv_heads = attention.heads / attention.group,
          .head_chunks = static_cast<int>(head_size / kChunkElements),
          .scale = static_cast<float>(scale),
          .exponent_scale = static_cast<float>(scale * std::numbers::log2e),
          .kept_scale = attention.dropout.scale()};
}

/// Calls `make<T, kDim>()` with the smallest padded size that the heads fit.
template <typename Make>
Launch with_heads(const Problem& p, DType dtype, Make make) {
  const auto padded_to = [&]<int kDim>() {
    return dtype == DType::bf16 ? make.template operator()<bf16, kDim>() : make.template operator()<f16, kDim>();
  };
  const int head_size = p.head_chunks * kChunkElements;
  if (head_size <= 64) return padded_to.template operator()<64>();
  if (head_size <= 96) return padded_to.template operator()<96>();
  if (head_size <= 128) return padded_to.template operator()<128>();
  if (head_size <= 256) return padded_to.template operator()<256>();
  return padded_to.template operator()<op::Attention::kMaxHeadSize>();
}

}  // namespace whelp::cuda::mma
