#include "backends/trial.h"
#include "support/on_every_target.h"

// A vendor's attention samples its own mask, so these tests read the mask off the result instead. With zero queries and
// keys, and the identity for values, y is the dropped probabilities themselves.

namespace whelp::testing {
namespace {

/// Also the head size. At 64, Hopper has kernels of whelp's own.
constexpr int64_t kLength = 128;
constexpr int64_t kSequences = 2;
constexpr int64_t kTokens = kSequences * kLength;
constexpr float kProbability = 0.25F;
constexpr size_t kVisible = kSequences * kLength * (kLength + 1) / 2;

Value two_sites(Trial& t) {
  const Value qkv = t.activation({kTokens, 3 * kLength});
  t.observe(attention(qkv, {1, kLength, kProbability}));
  return attention(qkv, {1, kLength, kProbability});
}

class AttentionDropout : public OnEveryTarget {
 protected:
  void SetUp() override {
    OnEveryTarget::SetUp();
    if (IsSkipped()) return;
    const DType dtype = device().info().precisions.front();
    trial_ = std::make_unique<Trial>(Case{"", two_sites}, Trial::Options{dtype, dtype});
    std::vector<double>& qkv = trial_->data(trial_->sources()[0]);
    std::vector<double>& dy = trial_->data("seed");
    std::ranges::fill(qkv, 0);
    std::ranges::fill(dy, 0);
    for (int64_t token = 0; token < kTokens; ++token) {
      qkv[(token * 3 + 2) * kLength + token % kLength] = 1;
      dy[token * kLength + token % kLength] = 1;
    }
  }

  Results run(const std::vector<double>& key) {
    trial_->data("key") = key;
    return trial_->run(device(), true);
  }
  [[nodiscard]] std::string gradient_name() const { return "d" + trial_->sources()[0]; }

 private:
  std::unique_ptr<Trial> trial_;
};

double share_that_differs(const std::vector<double>& a, const std::vector<double>& b) {
  double count = 0;
  for (size_t i = 0; i < a.size(); ++i) count += (a[i] == 0) != (b[i] == 0) ? 1 : 0;
  return count / kVisible;
}

TEST_P(AttentionDropout, DropsWithItsProbabilityAndScalesTheRest) {
  const std::vector<double> y = run({1, 2, 0}).at("y");
  double kept = 0;
  for (int64_t i = 0; i < kTokens * kLength; ++i) {
    if (y[i] == 0) continue;
    const int64_t query = i / kLength % kLength;
    ASSERT_LE(i % kLength, query);
    ASSERT_NEAR(y[i] * static_cast<double>(query + 1) * (1 - kProbability), 1, 0.01);
    ++kept;
  }
  EXPECT_NEAR(kept / kVisible, 1 - kProbability, 0.02);
}

TEST_P(AttentionDropout, BackwardUsesTheForwardMask) {
  const Results results = run({1, 2, 0});
  const std::vector<double>& dqkv = results.at(gradient_name());
  std::vector<double> transposed_dv;
  for (int64_t token = 0; token < kTokens; ++token) {
    const int64_t query = token % kLength;
    for (int64_t key = 0; key < kLength; ++key) {
      transposed_dv.push_back(dqkv[((token - query + key) * 3 + 2) * kLength + query]);
    }
  }
  EXPECT_LE(relative_error(transposed_dv, results.at("y")), 1e-2);
}

TEST_P(AttentionDropout, MasksAreIndependentAcrossStepsSitesAndMicroBatches) {
  constexpr double kByChance = 2 * kProbability * (1 - kProbability);
  const Results first = run({1, 2, 0});
  EXPECT_EQ(run({1, 2, 0}).at("y"), first.at("y"));
  EXPECT_NEAR(share_that_differs(first.at("observed0"), first.at("y")), kByChance, 0.03);
  EXPECT_NEAR(share_that_differs(run({5, 2, 0}).at("y"), first.at("y")), kByChance, 0.03);
  EXPECT_NEAR(share_that_differs(run({1, 2, kTokens}).at("y"), first.at("y")), kByChance, 0.03);
}

WHELP_RUN_ON_EVERY_TARGET(AttentionDropout);

}  // namespace
}  // namespace whelp::testing
