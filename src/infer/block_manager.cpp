#include "infer/block_manager.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/arithmetic.h"
#include "core/error.h"

namespace whelp {

BlockManager::BlockManager(const std::set<int32_t>& windows, const Limits& limits, int64_t first_tokens)
    : limits_(limits) {
  CacheSize first{ceil_div(std::min(first_tokens, limits.most_tokens), kBlockTokens)};
  for (const int32_t window : windows) {
    pools_[window].tables.resize(limits.slots);
    first.pool_blocks[window] = most_useful_blocks(window, first.table_blocks);
  }
  grow(first);
}

std::span<const int32_t> BlockManager::table(int32_t window, int slot) const {
  return pools_.at(window).tables.at(slot).blocks;
}

BlockManager::Entries BlockManager::entries_for(int32_t window, const SlotTokens& pass) {
  const int32_t first_key = op::CachedAttention{.window = window}.first_key(static_cast<int32_t>(pass.begin));
  return {first_key / kBlockTokens, ceil_div(pass.end, kBlockTokens)};
}

int64_t BlockManager::blocks_for(int32_t window, int64_t tokens) {
  return entries_for(window, {.begin = tokens - 1, .end = tokens}).size();
}

int64_t BlockManager::shortfall(int32_t window, const SlotTokens& pass) const {
  const Pool& pool = pools_.at(window);
  return entries_for(window, pass).size() - pool.tables.at(pass.slot).held.size() - std::ssize(pool.free);
}

/// A window may begin anywhere in a block. Only one slot at a time is in the midst of a chunk.
int64_t BlockManager::most_useful_blocks(int32_t window, int64_t table_blocks) const {
  const int64_t of_window = ceil_div(int64_t{window} - 1, kBlockTokens) + 1;
  return std::min(limits_.slots * table_blocks,
                  limits_.slots * of_window + ceil_div(limits_.longest_chunk, kBlockTokens));
}

bool BlockManager::can_resume(int slot, int64_t position) const {
  return position == 0 || std::ranges::all_of(pools_, [&](const auto& pool) {
           const Entries seen = entries_for(pool.first, {slot, position, position});
           const Entries held = pool.second.tables.at(slot).held;
           return held.begin <= seen.begin && seen.end <= held.end;
         });
}

bool BlockManager::is_large_enough_for(int64_t tokens) const {
  return std::ranges::all_of(size_.pool_blocks, [&](const auto& pool) {
    return tokens <= size_.table_blocks * kBlockTokens && blocks_for(pool.first, tokens) <= pool.second;
  });
}

void BlockManager::hold(Pool& pool, int slot, Entries wanted) {
  auto& [blocks, held] = pool.tables.at(slot);
  if (held == wanted) return;
  // Backwards, so that the next sequence takes them in the order in which they lie.
  for (int64_t entry = held.end - 1; entry >= held.begin; --entry) {
    if (!wanted.contains(entry)) pool.free.push_back(blocks[entry]);
  }
  for (int64_t entry = wanted.begin; entry < wanted.end; ++entry) {
    if (held.contains(entry)) continue;
    blocks[entry] = pool.free.back();
    pool.free.pop_back();
    ++version_;
  }
  held = wanted;
}

bool BlockManager::assign(const SlotTokens& pass) {
  const auto has_room = [&](const auto& pool) {
    return pass.end <= size_.table_blocks * kBlockTokens && shortfall(pool.first, pass) <= 0;
  };
  if (!std::ranges::all_of(pools_, has_room)) return false;
  for (auto& [window, pool] : pools_) hold(pool, pass.slot, entries_for(window, pass));
  return true;
}

bool BlockManager::release(int slot) {
  bool had_blocks = false;
  for (auto& [window, pool] : pools_) {
    had_blocks |= pool.tables.at(slot).held.size() > 0;
    hold(pool, slot, {});
  }
  return had_blocks;
}

std::optional<CacheSize> BlockManager::size_for(const SlotTokens& pass, int64_t expected_tokens,
                                                const Fits& fits) const {
  if (pass.end > limits_.most_tokens) {
    fail("a KV cache for {} tokens cannot take {}", limits_.most_tokens, pass.end);
  }
  expected_tokens = std::clamp(expected_tokens, pass.end, limits_.most_tokens);
  const int64_t expected_blocks = ceil_div(expected_tokens, kBlockTokens);
  CacheSize least{size_.table_blocks};
  if (expected_blocks > least.table_blocks) {
    least.table_blocks = std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(expected_blocks))),
                                  ceil_div(limits_.most_tokens, kBlockTokens));
  }
  CacheSize size = least;
  for (const auto& [window, blocks] : size_.pool_blocks) {
    const int64_t lacking =
        std::max({shortfall(window, pass), blocks_for(window, expected_tokens) - blocks, int64_t{0}});
    const int64_t roomy = std::max(lacking > 0 ? 2 * blocks : blocks, size.table_blocks);
    least.pool_blocks[window] = blocks + lacking;
    size.pool_blocks[window] =
        std::max(blocks + lacking, std::min(roomy, most_useful_blocks(window, size.table_blocks)));
  }
  while (!fits(size)) {
    if (size == least) return std::nullopt;
    for (auto& [window, blocks] : size.pool_blocks) blocks = std::midpoint(least.pool_blocks[window], blocks);
  }
  return size;
}

void BlockManager::grow(const CacheSize& size) {
  for (auto& [window, pool] : pools_) {
    std::vector<int32_t> added(size.pool_blocks.at(window) - size_.pool_blocks[window]);
    std::iota(added.rbegin(), added.rend(), static_cast<int32_t>(size_.pool_blocks[window]));
    pool.free.insert(pool.free.begin(), added.begin(), added.end());
    for (Table& table : pool.tables) table.blocks.resize(size.table_blocks);
  }
  size_ = size;
  ++version_;
}

}  // namespace whelp
