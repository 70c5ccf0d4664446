#pragma once

#include "backends/cuda/recurrent/delta_blocks.cuh"
#include "backends/cuda/recurrent/delta_run.cuh"

// The delta rule, 64 tokens at a time. Let the rows of Q, K and V be a chunk's tokens, S the state before it, D[i, j]
// the decay from token j to token i, γ[i] that from S to token i, and λ[j] that from token j to the chunk's end. No
// decay reaches across the start of a document. With β, γ and λ as diagonal matrices:
//
//     A = -D ∘ K Kᵀ below the diagonal      N = A (I - β A)⁻¹
//     B = D ∘ Q Kᵀ on and below it          P = B (I - β A)⁻¹
//     R = V - γ K S                         E = R + N β R, each token's error v - Sᵀ k
//     Y = γ Q S + P β R                     S' = γ[63] S + Kᵀ λ β E
//
// One kernel makes N and P of all chunks at once, and a second scans along the chunks for what depends on S. P β R is
// B β E, but where keys are alike the terms of that mostly cancel, and their rounding does not. Q and K stay as they
// came: the factors beside them carry their norms. No decay is above 1 and none is divided by.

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
    const float unbroken = mma::power_of_two(exponent[later] - exponent[earlier]);
    return earlier >= start[later] ? unbroken : 0;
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

/// The same block [later tokens, earlier tokens] of a triangular matrix for each Reader.
struct BlockPair {
  Block of_keys, of_queries;
};

/// Two such matrices in one square: the queries' lies transposed above the keys'.
class alignas(mma::kBankBytes) Triangles {
 public:
  __device__ void write_of_keys(int later, int earlier, const Fragment& block) { write_at(later, earlier, block); }

  /// The blocks are 0 outside their triangles.
  template <typename T>
  __device__ void write(int later, int earlier, BlockPair blocks) {
    const Fragment above = reordered(transposed_matrices(rounded<T>(blocks.of_queries)));
    if (later == earlier) {
      add_to(blocks.of_keys, widened<T>(above));
    } else {
      write_at(earlier, later, above);
    }
    write_at(later, earlier, rounded<T>(blocks.of_keys));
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
  __device__ void write_at(int strip, int slice, const Fragment& block) {
#pragma unroll
    for (int matrix = 0; matrix < 4; ++matrix) blocks_[strip][slice][matrix][lane()] = block[matrix];
  }

  uint32_t blocks_[kStrips][kStrips][4][kWarp];
};

/// A vector for each token, and `factor(token)` to scale it by.
template <typename Factor>
struct Scaled {
  const Vectors& vectors;
  Factor factor;
};

/// The dot products of each kind of readers with the writers, times the decay between them.
template <typename T>
__device__ BlockPair decayed_dots(const auto& key_readers, const auto& query_readers, int later, const auto& writers,
                                  int earlier, const Gates& gates) {
  BlockPair dots = {};
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    const Fragment right = writers.vectors.right_by_rows(earlier, slice);
    add_product<T>(dots.of_keys, key_readers.vectors.left(later, 0, slice), right);
    add_product<T>(dots.of_queries, query_readers.vectors.left(later, 0, slice), right);
  }
  dots.of_keys.for_each([&](float& of_keys, int r, int c) {
    const int i = row_in(later, r);
    const int j = column_in(earlier, c);
    const float weight = writers.factor(j) * gates.decay(i, j);
    of_keys *= key_readers.factor(i) * (sees(Reader::key, i, j) ? weight : 0);
    dots.of_queries(r, c) *= query_readers.factor(i) * (sees(Reader::query, i, j) ? weight : 0);
  });
  return dots;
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
