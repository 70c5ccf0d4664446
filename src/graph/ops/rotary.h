#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "core/rotation.h"
#include "graph/ops/traits.h"

// RoPE, as Llama has it.

namespace whelp::op {

/// queries [tokens, width], keys and values [tokens, key width], positions i32 [tokens], lengths? i32 [tokens] → qkv,
/// as Attention takes it
///
/// With n frequencies, elements j and n + j of each head of queries and of keys turn as a pair by position ·
/// frequencies[j] radians, and are multiplied by the scale. The rest of a head and the values pass as they are. A
/// negative position counts as 0.
struct Rotary {
  static constexpr Traits kTraits{.name = "rotary"};
  enum Input : uint8_t { kQueries, kKeys, kValues, kPositions, kLengths };
  /// Even.
  int64_t head_size = 0;
  /// At most half as many as a head has elements. None is negative.
  std::vector<double> frequencies;
  float scale = 1;

  int32_t original_context = std::numeric_limits<int32_t>::max();
  /// If there are any, they serve a token whose text is longer than the original context. A text reaches at least to
  /// the token itself, and `lengths` can say that it goes on.
  std::vector<double> long_frequencies;
  /// The queries' scale is also multiplied by 1 + query_growth · ln(1 + ⌊position / original_context⌋).
  float query_growth = 0;
};

/// dqkv, positions, lengths? → dqueries, dkeys, dvalues
struct RotaryGrad {
  static constexpr Traits kTraits{.name = "rotary_grad"};
  enum Input : uint8_t { kDqkv, kPositions, kLengths };
  Rotary rotary;
};

/// How kernels go through a head: in pairs, of which only the first so many turn.
struct HeadPairs {
  explicit HeadPairs(const Rotary& rotary)
      : all(static_cast<int>(rotary.head_size / 2)), rotated(static_cast<int>(rotary.frequencies.size())) {}

  /// The column of a pair's first element, for side 0, or of its second.
  [[nodiscard]] constexpr int column(int pair, int side) const {
    return pair + (pair < rotated ? side * rotated : side == 0 ? rotated : all);
  }

  int all, rotated;
};

/// Of core/rotation.h: so many entries for a short text, and then as many for a long one. Those past the last frequency
/// are 0.
inline std::vector<uint64_t> rope_turns(const Rotary& rotary, size_t entries) {
  std::vector<double> both = rotary.frequencies;
  both.resize(entries);
  const auto& second = rotary.long_frequencies.empty() ? rotary.frequencies : rotary.long_frequencies;
  both.insert(both.end(), second.begin(), second.end());
  both.resize(2 * entries);
  return turns_per_position(both);
}

}  // namespace whelp::op
