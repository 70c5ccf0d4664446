#include <set>

#include "data/batches/prefetcher.h"
#include "data/batches/split.h"
#include "data/batches/windows.h"
#include "data/tokens/fingerprint.h"
#include "data_test.h"

namespace whelp {
namespace {

/// 0, 1, 2, …, so that a token tells its own place.
TokenArray counting(int32_t count, int64_t vocabulary = 1000) {
  TokenArray tokens(vocabulary);
  for (int32_t id = 0; id < count; ++id) tokens.push_back(id);
  return tokens;
}

TEST(Split, CutsAtNineTenthsOrAGivenFraction) {
  for (int32_t count = 0; count < 200; ++count) {
    const TokenArray tokens = counting(count);
    const Split split = split_tokens(tokens.span());
    ASSERT_EQ(split.training.size(), count * 9 / 10);
    ASSERT_EQ(split.validation.size(), count - count * 9 / 10);
  }
  const TokenArray tokens = counting(10);
  EXPECT_EQ(ids_of(split_tokens(tokens.span(), 0.3).validation), (std::vector{7, 8, 9}));
  for (const double fraction : {1.0, -0.5, std::numeric_limits<double>::quiet_NaN()}) {
    EXPECT_TRUE(refuses([&] { split_tokens(tokens.span(), fraction); }, {"fraction"}));
  }
}

TEST(Fingerprint, DependsOnTheIdsAlone) {
  const TokenArray tokens = counting(50);
  EXPECT_EQ(fingerprint(tokens.span()), fingerprint(counting(50, 256).span()));
  EXPECT_EQ(fingerprint(tokens.span()), "0fee3a5e189bf254");  // checkpoints store it, so it must not change
  std::set<std::string> seen;
  for (int64_t first = 0; first < 25; ++first) {
    for (int64_t count = 1; count <= 25; ++count) seen.insert(fingerprint(tokens.span().subspan(first, count)));
  }
  EXPECT_EQ(seen.size(), 25 * 25);
}

TEST(TrainingBatch, DrawsEveryWindowAndNothingElse) {
  const TokenArray tokens = counting(12);
  std::set<int32_t> starts;
  for (int64_t step = 0; step < 500; ++step) {
    const Batch batch = windows_of(tokens.span(), 4)->training_batch(3, 7, step);
    ASSERT_EQ(batch.label_count(), 12);
    for (int32_t i = 0; i < 12; ++i) {
      ASSERT_EQ(batch.positions[i], i % 4);
      ASSERT_EQ(batch.tokens[i], batch.tokens[i - i % 4] + i % 4);
      ASSERT_EQ(batch.targets[i], batch.tokens[i] + 1);
    }
    starts.insert(batch.tokens[0]);
  }
  EXPECT_EQ(starts, (std::set{0, 1, 2, 3, 4, 5, 6, 7}));
}

TEST(TrainingBatch, DependsOnTheSeedAndTheStepAlone) {
  const TokenArray tokens = counting(1000);
  const auto batch = [&](uint64_t seed, int64_t step) {
    return windows_of(tokens.span(), 2)->training_batch(4, seed, step).tokens;
  };
  EXPECT_EQ(batch(1, 5), batch(1, 5));
  EXPECT_NE(batch(1, 5), batch(1, 6));
  EXPECT_NE(batch(1, 5), batch(2, 5));
}

TEST(EvaluationBatch, ScoresEveryTokenButTheFirstOnce) {
  for (int32_t count = 1; count < 30; ++count) {
    const TokenArray tokens = counting(count);
    const auto windows = windows_of(tokens.span(), 3);
    int32_t next = 1;
    for (int64_t index = 0; index < (windows->sequences() + 1) / 2; ++index) {
      const Batch batch = windows->evaluation_batch(2, index);
      ASSERT_GT(batch.label_count(), 0);
      for (size_t i = 0; i < batch.targets.size() && next < count; ++i, ++next) {
        ASSERT_EQ(batch.tokens[i], next - 1);
        ASSERT_EQ(batch.targets[i], next);
      }
      ASSERT_EQ(batch.label_count(), next - 1 - index * 6);
    }
    ASSERT_EQ(next, count);
  }
}

TEST(Prefetcher, KeepsTheOrderAndPassesErrorsOn) {
  const auto make = [](int64_t step) { return step < 40 ? Batch::blank(1, step) : throw Error("no step 40"); };
  const Prefetcher unused(make, 1);
  Prefetcher prefetcher(make, 10);
  for (int64_t step = 10; step < 40; ++step) ASSERT_EQ(prefetcher.next().length, step);
  EXPECT_TRUE(refuses<Error>([&] { prefetcher.next(); }, {"no step 40"}));
}

}  // namespace
}  // namespace whelp
