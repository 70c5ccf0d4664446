#include "data/batches/data_set.h"

#include <algorithm>
#include <map>
#include <set>

#include "data/batches/split.h"
#include "support/bad_input.h"

namespace whelp {
namespace {

/// Rows whose tokens count up, so that a token tells its own place.
class DataSetTest : public ::testing::Test {
 protected:
  void add_row(int64_t prompt, int64_t answer) {
    answers.insert(answers.end(), {tokens.size() + prompt, tokens.size() + prompt + answer});
    starts.insert(tokens.size());
    for (int64_t i = 0; i < prompt + answer; ++i) tokens.push_back(static_cast<int32_t>(tokens.size()));
    ends.push_back(tokens.size());
    hashes.push_back(Random(ends.size()).bits());
  }

  [[nodiscard]] Prepared rows() const {
    return {.tokens = tokens.span(), .row_ends = ends, .row_hashes = hashes, .answers = answers};
  }

  TokenArray tokens{1 << 20};
  std::vector<int64_t> ends;
  std::vector<int64_t> answers;
  std::vector<uint64_t> hashes;
  std::set<int64_t> starts;
  std::string notices;
  NoticeCallback listener = [this](std::string_view line) { notices.append(line) += '\n'; };
};

void count_targets(const Batch& batch, std::map<int32_t, int>& counts) {
  for (const int32_t target : batch.targets) {
    if (target != kIgnored) ++counts[target];
  }
}

TEST_F(DataSetTest, RowsShareASequenceWithPositionsOfTheirOwn) {
  add_row(2, 2);
  add_row(1, 2);
  const Batch batch = examples_to_score(rows(), {.context = 7}, {})->evaluation_batch(1, 0);
  EXPECT_EQ(batch.tokens, (std::vector{0, 1, 2, 4, 5, 0, 0}));
  EXPECT_EQ(batch.positions, (std::vector{0, 1, 2, 0, 1, 0, 1}));
  EXPECT_EQ(batch.targets, (std::vector{kIgnored, 2, 3, 5, 6, kIgnored, kIgnored}));

  const auto apart = examples_to_score(rows(), {.context = 7, .pack = false}, {});
  EXPECT_FALSE(apart->packed());
  EXPECT_EQ(apart->sequences(), 2);
  EXPECT_DOUBLE_EQ(apart->padding(2), 9.0 / 14);
}

TEST_F(DataSetTest, AnEpochShowsEachTrainingRowOnceAndNoValidationRow) {
  Random random(1);
  for (int row = 0; row < 500; ++row) add_row(1 + random.below(20), 1 + random.below(20));
  const DataSet set = hold_out(rows(), 0.1, {.context = 64}, listener);
  EXPECT_EQ(notices, "");
  EXPECT_LT(set.training->padding(4), 0.03);
  EXPECT_EQ(set.held_out_tokens, set.validation->tokens());

  const auto steps = static_cast<int64_t>(set.training->steps_per_epoch(4));
  std::set<std::set<int32_t>> company;
  for (const int64_t epoch : {0, 1, 1'000'000}) {
    std::map<int32_t, int> counts;
    for (int64_t step = epoch * steps; step < (epoch + 1) * steps; ++step) {
      const Batch batch = set.training->training_batch(4, 7, step);
      count_targets(batch, counts);
      for (size_t i = 0; i < batch.tokens.size(); ++i) {
        if (batch.targets[i] == kIgnored) continue;
        ASSERT_EQ(batch.targets[i], batch.tokens[i] + 1);
        ASSERT_EQ(batch.tokens[i] - batch.positions[i], *std::prev(starts.upper_bound(batch.tokens[i])));
      }
      for (int64_t i = 0; i < 4; ++i) company.emplace(&batch.tokens[i * 64], &batch.tokens[i * 64] + 64);
    }
    EXPECT_EQ(std::ssize(counts), set.training->label_count());
    count_targets(set.validation->evaluation_batch(set.validation->sequences(), 0), counts);
    for (size_t i = 0; i < answers.size(); i += 2) {
      for (auto id = static_cast<int32_t>(answers[i]); id < answers[i + 1]; ++id) ASSERT_EQ(counts[id], 1);
    }
    EXPECT_EQ(std::ssize(counts), set.training->label_count() + set.validation->label_count());
  }
  EXPECT_GT(std::ssize(company), 2 * set.training->sequences()) << "rows have the same neighbours in every epoch";

  const DataSet again = hold_out(rows(), 0.1, {.context = 64, .validation_tokens = 100}, {});
  EXPECT_EQ(again.training->training_batch(4, 7, 99).tokens, set.training->training_batch(4, 7, 99).tokens);
  EXPECT_NE(again.training->training_batch(4, 8, 99).tokens, set.training->training_batch(4, 7, 99).tokens);
  EXPECT_EQ(again.held_out_tokens, set.held_out_tokens);
  EXPECT_TRUE(again.validation->tokens() >= 100 && again.validation->tokens() < 140);
}

TEST_F(DataSetTest, ALongDocumentIsSplitAndWhollyScored) {
  add_row(0, 11);
  const auto examples = examples_to_score(rows(), {.context = 4}, listener);
  EXPECT_EQ(examples->evaluation_batch(3, 0).targets, (std::vector{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, kIgnored, kIgnored}));
  EXPECT_EQ(notices, "");
}

TEST_F(DataSetTest, ALongRowIsCutOrSkippedAndCounted) {
  add_row(4, 3);
  add_row(5, 1);
  add_row(4, 1);
  EXPECT_EQ(examples_to_score(rows(), {.context = 4}, listener)->label_count(), 2);
  EXPECT_TRUE(mentions(notices, {"skipped 1 of 3 rows", "cut 1 of 3 rows", "context = 6"}));
  EXPECT_TRUE(refuses([&] { hold_out(rows(), 0.1, {.context = 3}, {}); }, {"no row is left of 3 rows", "context = 6"}));
}

TEST_F(DataSetTest, AFewRowsAllTrain) {
  for (int row = 0; row < 3; ++row) add_row(2, 3);
  const DataSet set = hold_out(rows(), 0.1, {.context = 32}, listener);
  EXPECT_TRUE(mentions(notices, {"with 3 rows, none is held out", "training loss"}));
  EXPECT_EQ(set.held_out_tokens, 0);
  EXPECT_EQ(set.validation->label_count(), 9);
  EXPECT_EQ(set.training->steps_per_epoch(8), 1);
  EXPECT_EQ(set.training->training_batch(8, 1, 5).label_count(), 9);
}

TEST_F(DataSetTest, ValidationLeavesOutTheRowsThatAreTrainedOn) {
  for (int row = 0; row < 4; ++row) add_row(2, 3);
  Prepared validation = rows();
  const std::vector<uint64_t> others{hashes[2], 1, 2, hashes[0]};
  validation.row_hashes = others;
  EXPECT_EQ(pair_up(rows(), validation, {.context = 32}, listener).validation->label_count(), 6);
  EXPECT_TRUE(mentions(notices, {"left out 2 of 4 validation rows"}));
  EXPECT_EQ(pair_up(rows(), rows(), {.context = 32}, listener).validation->label_count(), 12);
  EXPECT_TRUE(mentions(notices, {"every validation row is also trained on"}));
}

TEST_F(DataSetTest, TheContextForMostRowsCutsOneInAHundred) {
  for (int row = 1; row <= 200; ++row) add_row(row, 1);
  EXPECT_EQ(context_for_most_rows(rows()), 198);
}

TEST_F(DataSetTest, RowsAreHeldOutByTheirHashesAlone) {
  for (int row = 0; row < 2000; ++row) add_row(1, 1);
  const std::vector<bool> held = held_out_rows(hashes, 0.1);
  EXPECT_NEAR(std::ranges::count(held, true), 200, 50);

  std::vector<uint64_t> grown(hashes.rbegin(), hashes.rend());
  grown.insert(grown.end(), hashes.begin(), hashes.end());
  const std::vector<bool> again = held_out_rows(grown, 0.1);
  EXPECT_TRUE(std::equal(held.rbegin(), held.rend(), again.begin()));
  EXPECT_TRUE(std::equal(held.rbegin(), held.rend(), again.rbegin()));
}

TEST(HeldOutRows, LeaveNeitherSideEmpty) {
  const std::vector<uint64_t> low{3, 1, 2, 1};
  EXPECT_EQ(held_out_rows(low, 0.5), (std::vector{false, true, true, true}));
  const std::vector<uint64_t> high{~uint64_t{1}, ~uint64_t{3}, ~uint64_t{2}};
  EXPECT_EQ(held_out_rows(high, 0.5), (std::vector{false, true, false}));
  EXPECT_EQ(held_out_rows(std::vector<uint64_t>(100, 7), 0.5), std::vector(100, false));
}

TEST_F(DataSetTest, ATextSaysWhichSplitIsTooShort) {
  add_row(0, 100);
  const Prepared text{tokens.span()};
  EXPECT_FALSE(hold_out(text, 0.1, {.context = 9}, {}).training->packed());
  EXPECT_TRUE(
      refuses([&] { hold_out(text, 0.1, {.context = 10}, {}); }, {"validation split has 10 tokens", "least 11"}));
  EXPECT_TRUE(refuses([&] { hold_out(text, 0.1, {.context = 90}, {}); }, {"training split has 90 tokens", "least 91"}));
  EXPECT_EQ(pair_up(rows(), text, {.context = 9, .validation_tokens = 20}, {}).validation->label_count(), 20);
}

}  // namespace
}  // namespace whelp
