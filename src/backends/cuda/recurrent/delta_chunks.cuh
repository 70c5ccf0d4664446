#pragma once

#include "backends/cuda/recurrent/delta_blocks.cuh"
#include "backends/cuda/recurrent/delta_run.cuh"

// The delta rule, 64 tokens at a time. Let the rows of Q, K and V be a chunk's tokens, S the state before it, D[i, j]
// the decay from token j to token i, γ[i] that from S to token i, and λ[j] that from token j to the chunk's end. No
// decay reaches across the start of a document. With β, γ and λ as diagonal matrices:
//
//     A = D ∘ K Kᵀ below the diagonal     N = A (I + β A)⁻¹     P = D ∘ Q Kᵀ on and below it
//     E = (I - N β) (V - γ K S)           each token's error, v - Sᵀ k
//     Y = γ Q S + P β E                   S' = γ[63] S + Kᵀ λ β E
//
// Only E, Y and S' depend on S. So one kernel makes N and P of all chunks at once, and a second scans along the chunks.
// Q and K stay as they came: the factors beside them carry their norms. No decay is above 1 and none is divided by.

namespace whelp::cuda::delta {

constexpr int kChunk = 64;
/// Of a chunk's tokens: one for each warp.
constexpr int kStrips = kChunk / kSide;
static_assert(kStrips == mma::kWarps);
/// Smaller heads are padded with zeros.
constexpr int kDim = op::DeltaRule::kMaxHeadSize;
constexpr int kSlices = kDim / kSide;

using Vectors = mma::Tile<kChunk, kDim>;

/// Of a chunk's tokens. Padding neither decays nor writes.
struct alignas(sizeof(uint4)) Gates {
  /// log2 of the decay since the start of the chunk, or of the token's document if that is later.
  float exponent[kChunk];
  /// The first token of its document, or -1 if that is in an earlier chunk.
  int start[kChunk];
  float beta[kChunk];
  /// γ, γ and λ, each times the vector's scale.
  float query_read[kChunk], key_read[kChunk], key_write[kChunk];

  __device__ float decay(int later, int earlier) const {
    return earlier >= start[later] ? mma::power_of_two(exponent[later] - exponent[earlier]) : 0;
  }
  /// γ
  __device__ float state_decay(int t) const { return start[t] < 0 ? mma::power_of_two(exponent[t]) : 0; }
};

/// What normalizes a chunk's vectors.
struct alignas(sizeof(uint4)) Scales {
  float query[kChunk], key[kChunk];
};

/// A token reads what earlier ones wrote twice: with its key, and then with its query, which sees its own write too.
enum class Reader : uint8_t { key, query };

constexpr bool sees(Reader reader, int later, int earlier) {
  return reader == Reader::key ? earlier < later : earlier <= later;
}

/// A triangular matrix [later token, earlier token] for each Reader, in one square: the queries' lies transposed above
/// the keys'.
class alignas(mma::kBankBytes) Triangles {
 public:
  /// To the warp's strip of the square.
  __device__ void write(int slice, const Fragment& block) {
#pragma unroll
    for (int matrix = 0; matrix < 4; ++matrix) blocks_[warp()][slice][matrix][lane()] = block[matrix];
  }

  /// A block of a triangle in shared memory, or its transpose, as an A operand.
  __device__ Fragment left(Reader reader, int later, int earlier, bool transposes = false) const {
    const bool is_above = reader == Reader::query;
    const uint32_t row =
        mma::shared_address(is_above ? blocks_[earlier][later] : blocks_[later][earlier]) + lane() * sizeof(uint4);
    Fragment block = is_above == transposes ? mma::load_matrices(row) : reordered(mma::load_transposed(row));
    if (later != earlier) return block;
    const auto kept = [&](int r, int c) {
      return transposes ? sees(reader, first_column() + c, first_row() + r)
                        : sees(reader, first_row() + r, first_column() + c);
    };
    const uint32_t mask = (kept(0, 0) ? 0xffffU : 0) | (kept(0, 1) ? 0xffff0000U : 0);
    return {block[0] & mask, transposes ? 0 : block[1], transposes ? block[2] : 0, block[3] & mask};
  }
  __device__ Fragment right(Reader reader, int later, int earlier, bool transposes = false) const {
    return reordered(left(reader, later, earlier, transposes));
  }

 private:
  uint32_t blocks_[kStrips][kStrips][4][kWarp];
};

/// A block of the warp's strip of a Triangles: the dot products of the readers' and the writers' vectors, times their
/// decay and `factor(later, earlier)`.
template <typename T, Reader kReader, typename Factor>
__device__ Block decayed_dots(const Vectors& readers, const Vectors& writers, int slice, const Gates& gates,
                              Factor factor) {
  constexpr bool kIsAbove = kReader == Reader::query;
  const int strip = warp();
  Block block = kIsAbove ? dots<T>(writers, strip, readers, slice) : dots<T>(readers, strip, writers, slice);
  block.for_each([&](float& dot, int r, int c) {
    const int later = kIsAbove ? column_in(slice, c) : row_in(strip, r);
    const int earlier = kIsAbove ? row_in(strip, r) : column_in(slice, c);
    const float weighted = dot * factor(later, earlier) * gates.decay(later, earlier);
    dot = sees(kReader, later, earlier) ? weighted : 0;
  });
  return block;
}

/// Fills the warp's strip with `of_keys(slice)` and `of_queries(slice)`, which are 0 outside their triangles.
template <typename T, typename OfKeys, typename OfQueries>
__device__ void fill_strip(Triangles& triangles, OfKeys of_keys, OfQueries of_queries) {
  const int strip = warp();
#pragma unroll
  for (int slice = 0; slice < kStrips; ++slice) {
    Block block = {};
    if (slice >= strip) block = of_queries(slice);
    if (slice <= strip) {
      Block below = of_keys(slice);
      block.for_each([&](float& x, int r, int c) { x += below(r, c); });
    }
    triangles.write(slice, rounded<T>(block));
  }
}

/// All of a chunk that does not depend on the state.
struct Prepared {
  /// N and P.
  Triangles triangles;
  Gates gates;
  Scales scales;
};

/// The argument of the kernels: a problem, and the parts of its scratch.
struct Chunked : Problem {
  explicit Chunked(const Problem& p)
      : Problem(p),
        chunks(static_cast<int>(ceil_div(length, kChunk))),
        key_slices(static_cast<int>(ceil_div(rule.key_size, kSide))),
        value_slices(static_cast<int>(ceil_div(rule.value_size, kSide))),
        prepared_bytes(runs() * chunks * int64_t{sizeof(Prepared)}),
        states_bytes(runs() * chunks * key_slices * value_slices * kWarp * int64_t{sizeof(Fragment)}) {}

  __device__ Prepared& prepared(const Run& run, int chunk) const {
    return reinterpret_cast<Prepared*>(scratch)[run.index * chunks + chunk];
  }

  /// Only the gradient has the rest. A lane's part of a block of Sᵀ, or of the gradient of S'ᵀ, as an A operand. The
  /// next key slice's is kWarp further.
  __device__ Fragment* state(const Run& run, int chunk, int value_slice, bool is_gradient) const {
    auto* all = reinterpret_cast<Fragment*>(scratch + prepared_bytes + (is_gradient ? states_bytes : 0));
    return all + ((run.index * chunks + chunk) * value_slices + value_slice) * key_slices * kWarp + lane();
  }
  /// E, laid out like y.
  __device__ void* errors() const { return scratch + prepared_bytes + 2 * states_bytes; }
  [[nodiscard]] int64_t backward_bytes() const {
    return prepared_bytes + 2 * states_bytes + runs() * length * rule.value_size * int64_t{sizeof(uint16_t)};
  }

  int chunks, key_slices, value_slices;
  int64_t prepared_bytes, states_bytes;
};

__device__ inline Head head_at(void* tensor, int64_t first, int width, int size, int tokens) {
  constexpr int kElements = mma::kChunkElements;
  return {static_cast<uint4*>(tensor) + first / kElements, width / kElements, size / kElements, tokens};
}

/// In qkv or dqkv.
__device__ inline Head queries_of(const Run& run, void* tensor) {
  return head_at(tensor, run.query(0), run.p.rule.qkv_width(), run.p.rule.key_size, run.tokens);
}
__device__ inline Head keys_of(const Run& run, void* tensor) {
  return head_at(tensor, run.key(0), run.p.rule.qkv_width(), run.p.rule.key_size, run.tokens);
}
__device__ inline Head values_of(const Run& run, void* tensor) {
  return head_at(tensor, run.value(0), run.p.rule.qkv_width(), run.p.rule.value_size, run.tokens);
}
/// In y or what is like it, with the padding.
__device__ inline Head results_of(const Run& run, void* tensor) {
  return head_at(tensor, run.result(0), run.p.rule.value_width(), run.p.rule.value_size, run.p.length);
}

/// Launches the kernel of the problem's type.
template <typename Shared>
Launch launch_chunked(void (*of_bf16)(Chunked), void (*of_f16)(Chunked), int64_t blocks, const Chunked& p) {
  return launcher(p.dtype == DType::bf16 ? of_bf16 : of_f16, {static_cast<unsigned>(blocks), kThreads, sizeof(Shared)},
                  p);
}

/// Makes each chunk's Prepared.
Launch prepare_chunks(const Chunked& p);
/// Makes the states, their gradients and E, and leaves the gradient of β E where that of V belongs.
Launch scan_both_ways(const Chunked& p);

}  // namespace whelp::cuda::delta
