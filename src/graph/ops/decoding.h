#pragma once

#include <cstdint>
#include <limits>

#include "graph/ops/traits.h"

// The operations that only generation has. None has a gradient.

namespace whelp::op {

/// x [rows, k], a matrix that is a variable [n, k], scales?, bias? [n] → x · matrixᵀ + bias, in x's type or f32
///
/// For a few rows, where reading the matrix is all the cost. With scales, f32 [n], the matrix is codes as
/// graph/ops/low_bit.h lays them out, and each of its rows is multiplied by its scale; x is not rounded. The matrix may
/// also be blocks, and then all may be rounded as in a QuantizedMatmul that may_round. The bias has x's type.
struct Gemv {
  static constexpr Traits kTraits{.name = "gemv"};
  enum Input : uint8_t { kX, kMatrix, kScales, kBias };
  /// It takes more, but a Matmul is then faster.
  static constexpr int64_t kMostRows = 16;
};

/// qkv as Attention takes it, positions i32 [tokens], block tables i32 [sequences, table blocks], and a variable: the
/// pool [blocks · kBlockTokens, 2 · KV width] → y [tokens, width]
///
/// A paged KV cache. A sequence's position p has row p % kBlockTokens of the block that entry p / kBlockTokens of its
/// table names. First every token's keys and values go to its own row; then each token attends to the rows of the
/// positions from first_key to its own, whose blocks must be in the pool. Other entries of a table may be anything.
///
/// A token whose position is outside the table, or whose own block is outside the pool, is padding: it stores nothing,
/// and its y is 0. The other positions of a sequence are consecutive. Sequences may share the blocks that they only
/// read. No operation may compute the tables.
struct CachedAttention {
  static constexpr Traits kTraits{.name = "cached_attention", .mutates = true};
  /// Large enough that memory is still read in long runs.
  static constexpr int kBlockTokens = 64;
  enum Input : uint8_t { kQkv, kPositions, kBlockTables, kPool };
  int heads = 1;
  int group = 1;
  /// See Attention::window.
  int32_t window = std::numeric_limits<int32_t>::max();

  [[nodiscard]] constexpr int32_t first_key(int32_t position) const {
    return position < window ? 0 : position - window + 1;
  }
};

/// logits f32 [rows, ≥ classes], settings i32 [rows, kSamplingWords], and two variables: positions i32 [rows] and seen
/// i32 [rows, ⌈classes / 32⌉] → tokens i32 [rows]
///
/// Samples each row's next token as core/sampling.h defines it, sets that token's bit in `seen`, and adds 1 to the
/// row's position. The penalty is for the tokens whose bit is set: bit t % 32 of word t / 32. A row whose position is
/// negative is padding: it gives 0 and changes nothing. One with a NaN, or with no finite largest logit after the
/// penalty, gives kBroken and changes nothing.
struct Sample {
  static constexpr Traits kTraits{.name = "sample", .mutates = true};
  enum Input : uint8_t { kLogits, kSettings, kPositions, kSeen };
  static constexpr int32_t kBroken = -1;
  int64_t classes = 0;
};

}  // namespace whelp::op
