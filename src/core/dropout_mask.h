#pragma once

#include <cstdint>

// The definition of every dropout mask. It needs only 32-bit multiplies, shifts and xors, so that vector units and
// shaders draw the same bits cheaply, and no mask is ever stored.

namespace whelp {

/// A keyed bijection of 32-bit counters: three multiply-xorshift rounds.
constexpr uint32_t scramble(uint32_t counter, uint32_t offset, uint32_t salt) {
  uint32_t x = counter + offset;
  x = (x ^ (x >> 17)) * 0xed5ad4bbU;
  x = (x ^ (x >> 11) ^ salt) * 0xac4c1b51U;
  x = (x ^ (x >> 15)) * 0x31848babU;
  return x ^ (x >> 14);
}

/// What a graph's dropout input holds, as i32[3].
struct DropoutKey {
  uint32_t low;  // `low` and `high` are drawn from the seed and the step
  uint32_t high;
  uint32_t first_token;  // of this micro-batch, in the whole step's batch
};

/// The mask of one row.
struct DropoutRow {
  uint32_t offset;
  uint32_t salt;
  uint32_t threshold;

  [[nodiscard]] constexpr bool keeps(uint32_t column) const { return scramble(column, offset, salt) >= threshold; }
};

/// One use of dropout in a model.
struct DropoutSite {
  float rate = 0;
  uint32_t index = 0;

  [[nodiscard]] constexpr bool active() const { return rate > 0; }
  /// What kept values are multiplied by.
  [[nodiscard]] constexpr float scale() const { return 1 / (1 - rate); }
  [[nodiscard]] constexpr uint32_t threshold() const { return static_cast<uint32_t>(rate * 0x1p32F); }
  /// That of its first head.
  [[nodiscard]] constexpr uint32_t stream() const { return index << 12; }

  /// The mask of a token of the micro-batch. Attention has one for each head, whose columns are the keys.
  [[nodiscard]] constexpr DropoutRow row(const DropoutKey& key, int64_t token, int head = 0) const {
    const uint32_t own = stream() + static_cast<uint32_t>(head);
    const uint32_t a = scramble(own, key.low, key.high);
    const uint32_t b = scramble(own, key.high, ~key.low);
    const uint32_t counter = key.first_token + static_cast<uint32_t>(token);
    return {scramble(counter, a, b), scramble(counter, b, ~a), threshold()};
  }
};

/// Beyond this many heads, the masks of two sites would coincide.
constexpr int kMaxHeads = 1 << 12;

}  // namespace whelp
