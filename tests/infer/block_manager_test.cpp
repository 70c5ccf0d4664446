#include "infer/block_manager.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/random.h"
#include "nn/memory.h"

namespace whelp {
namespace {

bool always(const CacheSize& /*size*/) { return true; }

/// Pools whose rows say which token of which text they hold.
class Simulation {
 public:
  Simulation(const std::set<int32_t>& windows, const BlockManager::Limits& limits, int64_t first_tokens)
      : blocks(windows, limits, first_tokens), texts_(limits.slots) {}

  /// Writes the pass's rows as a device would, and then expects every row that it sees to be its own text's.
  void run(const SlotTokens& pass) {
    if (pass.begin == 0) texts_[pass.slot] = ++begun_;
    const int text = texts_[pass.slot];
    for (const auto& [window, count] : blocks.size().pool_blocks) {
      std::vector<Row>& rows = rows_[window];
      rows.resize(count * kBlockTokens);
      const std::span table = blocks.table(window, pass.slot);
      ASSERT_EQ(std::ssize(table), blocks.size().table_blocks);
      ASSERT_GE(std::ranges::min(table), 0);
      ASSERT_LT(std::ranges::max(table), count);
      const auto row = [&](int64_t position) -> Row& {
        return rows[table[position / kBlockTokens] * kBlockTokens + position % kBlockTokens];
      };
      for (int64_t position = pass.begin; position < pass.end; ++position) row(position) = {text, position};
      for (int64_t position = std::max<int64_t>(pass.begin - window + 1, 0); position < pass.end; ++position) {
        if (row(position) != Row(text, position)) FAIL() << "position " << position << " of window " << window;
      }
    }
  }

  BlockManager blocks;

 private:
  using Row = std::pair<int, int64_t>;

  std::map<int32_t, std::vector<Row>> rows_;
  std::vector<int> texts_;
  int begun_ = 0;
};

TEST(BlockManager, EveryPassSeesItsOwnTokensWhateverTheOthersDo) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto below = [&](int64_t bound) { return static_cast<int64_t>(random.below(bound)); };
    const BlockManager::Limits limits{1 + static_cast<int>(below(4)), 1 + below(700), 1 + below(150)};
    std::set<int32_t> windows{static_cast<int32_t>(1 + below(200)), static_cast<int32_t>(1 + below(3))};
    if (seed % 2 == 0) windows.insert(kNoWindow);
    // A cache that starts at its full size never has to grow, which the samples during training rely on.
    const bool starts_full = seed % 4 == 0;
    Simulation simulation(windows, limits, starts_full ? limits.most_tokens : 1);
    BlockManager& blocks = simulation.blocks;
    std::vector<int64_t> held(limits.slots);

    for (int turn = 0; turn < 200; ++turn) {
      const auto slot = static_cast<int>(below(limits.slots));
      ASSERT_TRUE(blocks.can_resume(slot, held[slot]));
      if (below(40) == 0) {
        ASSERT_EQ(blocks.release(slot), std::exchange(held[slot], 0) > 0);
        continue;
      }
      int64_t begin = below(10) == 0 ? below(held[slot] + 1) : held[slot];
      if (begin == limits.most_tokens || !blocks.can_resume(slot, begin)) begin = 0;
      const int64_t count = below(2) == 0 ? 1 : 1 + below(limits.longest_chunk);
      const SlotTokens pass{slot, begin, std::min(begin + count, limits.most_tokens)};

      const std::span table = blocks.table(*windows.begin(), slot);
      const std::vector<int32_t> table_before(table.begin(), table.end());
      const int64_t version = blocks.version();
      if (!blocks.assign(pass)) {
        ASSERT_FALSE(starts_full);
        blocks.grow(blocks.size_for(pass, below(limits.most_tokens), always).value());
        ASSERT_TRUE(blocks.assign(pass));
      }
      ASSERT_TRUE(blocks.version() > version || std::ranges::equal(blocks.table(*windows.begin(), slot), table_before));
      ASSERT_NO_FATAL_FAILURE(simulation.run(pass));
      ASSERT_TRUE(blocks.assign({slot, pass.end - 1, pass.end}));
      held[slot] = pass.end;
    }
    for (const auto& [window, count] : blocks.size().pool_blocks) {
      EXPECT_LE(count, limits.slots * ceil_div(limits.most_tokens, kBlockTokens));
      EXPECT_LE(count * kBlockTokens, limits.slots * (window + 2 * kBlockTokens) + limits.longest_chunk + kBlockTokens);
    }
  }
}

TEST(BlockManager, AStepChangesATableOnlyAtTheStartOfABlock) {
  BlockManager blocks({10, kNoWindow}, {1, 1000, 1}, 1000);
  for (int64_t position = 0; position < 1000; ++position) {
    const int64_t version = blocks.version();
    ASSERT_TRUE(blocks.assign({0, position, position + 1}));
    EXPECT_EQ(blocks.version() > version, position % kBlockTokens == 0) << position;
  }
}

TEST(BlockManager, GrowthIsAsRoomyAsTheDeviceAllows) {
  BlockManager blocks({kNoWindow}, {4, 10'000, 512}, 256);
  ASSERT_TRUE(blocks.assign({0, 0, 256}));
  const auto size_within = [&](int64_t expected_tokens, int64_t most_blocks) {
    return blocks.size_for({0, 256, 1100}, expected_tokens,
                           [&](const CacheSize& size) { return size.pool_blocks.at(kNoWindow) <= most_blocks; });
  };
  EXPECT_EQ(size_within(0, 1000), (CacheSize{32, {{kNoWindow, 32}}}));
  EXPECT_EQ(size_within(9000, 1000), (CacheSize{157, {{kNoWindow, 157}}}));
  EXPECT_EQ(size_within(0, 30), (CacheSize{32, {{kNoWindow, 25}}}));
  EXPECT_EQ(size_within(0, 18), (CacheSize{32, {{kNoWindow, 18}}}));
  EXPECT_EQ(size_within(0, 17), std::nullopt);
  // One long sequence among short ones needs a longer table, and no more blocks.
  EXPECT_EQ(blocks.size_for({0, 256, 257}, 0, always), (CacheSize{8, {{kNoWindow, 16}}}));
}

}  // namespace
}  // namespace whelp
