#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "graph/ops/decoding.h"

namespace whelp {

constexpr int64_t kBlockTokens = op::CachedAttention::kBlockTokens;

/// The size of a paged KV cache, on which the shapes of a decoding graph depend.
struct CacheSize {
  /// The entries of a sequence's block table.
  int64_t table_blocks = 0;
  /// By window: the blocks in the pool of each layer that has that window.
  std::map<int32_t, int64_t> pool_blocks;

  bool operator==(const CacheSize&) const = default;
};

/// The positions from `begin` up to `end`, which one pass takes of the sequence in a slot.
struct SlotTokens {
  int slot = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

/// Hands out the blocks of a KV cache to the sequences in some slots, and keeps their block tables. It is bookkeeping
/// alone, and knows no device. Since a device has one queue, a block may change hands as soon as the last pass that
/// reads it has been queued.
class BlockManager {
 public:
  struct Limits {
    int slots = 1;
    /// Of a sequence, and of one pass.
    int64_t most_tokens = 1;
    int64_t longest_chunk = 1;
  };
  using Fits = std::function<bool(const CacheSize&)>;

  /// At first, all the slots can hold `first_tokens` at once.
  BlockManager(const std::set<int32_t>& windows, const Limits& limits, int64_t first_tokens);

  [[nodiscard]] const CacheSize& size() const { return size_; }
  /// The entries of blocks that the slot does not hold are stale, but always name some block of the pool.
  [[nodiscard]] std::span<const int32_t> table(int32_t window, int slot) const;
  /// It rises whenever a table changes.
  [[nodiscard]] int64_t version() const { return version_; }
  /// Whether the slot still has all the earlier tokens that one at this position sees.
  [[nodiscard]] bool can_resume(int slot, int64_t position) const;
  /// Whether a sequence that had the cache to itself could reach so many tokens.
  [[nodiscard]] bool is_large_enough_for(int64_t tokens) const;

  /// Leaves the slot with just the blocks that a pass writes or sees. If the cache is too small for that, it changes
  /// nothing, and says no.
  bool assign(const SlotTokens& pass);
  /// Takes back all of a slot's blocks, and says whether it had any.
  bool release(int slot);

  /// A size that `fits`, at which a pass can be assigned, and which is large enough for `expected_tokens`. If possible
  /// it doubles what ran out. It is never more than all the slots could fill.
  [[nodiscard]] std::optional<CacheSize> size_for(const SlotTokens& pass, int64_t expected_tokens,
                                                  const Fits& fits) const;
  /// All blocks keep their numbers and their holders.
  void grow(const CacheSize& size);

 private:
  /// Neighbouring entries of a table.
  struct Entries {
    int64_t begin = 0;
    int64_t end = 0;

    [[nodiscard]] int64_t size() const { return end - begin; }
    [[nodiscard]] bool contains(int64_t entry) const { return entry >= begin && entry < end; }
    bool operator==(const Entries&) const = default;
  };
  struct Table {
    std::vector<int32_t> blocks;
    Entries held;
  };
  struct Pool {
    /// The last is taken first.
    std::vector<int32_t> free;
    /// One for each slot.
    std::vector<Table> tables;
  };

  [[nodiscard]] static Entries entries_for(int32_t window, const SlotTokens& pass);
  /// Those that the last of so many tokens sees.
  [[nodiscard]] static int64_t blocks_for(int32_t window, int64_t tokens);
  /// How many blocks the pool lacks for the pass. It may be negative.
  [[nodiscard]] int64_t shortfall(int32_t window, const SlotTokens& pass) const;
  [[nodiscard]] int64_t most_useful_blocks(int32_t window, int64_t table_blocks) const;
  void hold(Pool& pool, int slot, Entries wanted);

  Limits limits_;
  CacheSize size_;
  std::map<int32_t, Pool> pools_;
  int64_t version_ = 0;
};

}  // namespace whelp
