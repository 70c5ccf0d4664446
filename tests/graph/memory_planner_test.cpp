#include "graph/memory_planner.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "core/arithmetic.h"
#include "core/random.h"
#include "whelp/error.h"

namespace whelp {
namespace {

constexpr int kSteps = 40;

std::vector<Lifetime> random_lifetimes(Random& random) {
  std::vector<Lifetime> lifetimes(1 + random.below(80));
  for (Lifetime& lifetime : lifetimes) {
    lifetime.bytes = 1 + random.below(int64_t{1} << random.below(17));
    lifetime.first = static_cast<int>(random.below(kSteps));
    lifetime.last = lifetime.first + static_cast<int>(random.below(kSteps - lifetime.first));
  }
  return lifetimes;
}

void expect_sound(const std::vector<Lifetime>& lifetimes, const Layout& layout, const LayoutLimits& limits) {
  for (size_t i = 0; i < lifetimes.size(); ++i) {
    const auto [buffer, offset] = layout.placements[i];
    ASSERT_EQ(offset % kTensorAlignment, 0);
    ASSERT_LE(offset + lifetimes[i].bytes, layout.buffer_bytes.at(buffer));
    ASSERT_LE(layout.buffer_bytes[buffer], limits.max_buffer_bytes);
    for (size_t j = 0; j < i; ++j) {
      const Placement other = layout.placements[j];
      if (other.buffer != buffer) continue;
      ASSERT_FALSE(limits.isolate);
      const bool apart_in_time = lifetimes[i].last < lifetimes[j].first || lifetimes[j].last < lifetimes[i].first;
      ASSERT_TRUE(apart_in_time || offset + lifetimes[i].bytes <= other.offset ||
                  other.offset + lifetimes[j].bytes <= offset);
    }
  }
}

TEST(MemoryPlanner, WhatIsAliveTogetherNeverOverlaps) {
  Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Lifetime> lifetimes = random_lifetimes(random);
    const LayoutLimits limits{(int64_t{1} << 16) + random.below(1 << 18), trial % 10 == 0};
    expect_sound(lifetimes, plan_memory(lifetimes, limits), limits);

    std::vector<int64_t> sizes;
    for (Lifetime& lifetime : lifetimes) {
      sizes.push_back(lifetime.bytes);
      lifetime = {lifetime.bytes};
    }
    expect_sound(lifetimes, pack_memory(sizes, limits), limits);
  }
}

TEST(MemoryPlanner, StaysNearTheMostThatIsEverAlive) {
  Random random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const std::vector<Lifetime> lifetimes = random_lifetimes(random);
    std::vector<int64_t> alive(kSteps);
    for (const auto& [bytes, first, last] : lifetimes) {
      for (int step = first; step <= last; ++step) alive[step] += round_up(bytes, kTensorAlignment);
    }
    EXPECT_LE(plan_memory(lifetimes, {}).total_bytes(), std::ranges::max(alive) * 3 / 2);
  }
}

TEST(MemoryPlanner, TakesSizesBeyond32BitsAndRefusesWhatNoBufferHolds) {
  constexpr int64_t kLarge = int64_t{5} << 32;
  const std::vector<Lifetime> lifetimes{{kLarge, 0, 1}, {kLarge, 1, 2}, {kLarge, 2, 3}};
  EXPECT_EQ(plan_memory(lifetimes, {}).total_bytes(), 2 * kLarge);
  EXPECT_THROW(plan_memory(lifetimes, {kLarge - 1}), Error);
}

}  // namespace
}  // namespace whelp
