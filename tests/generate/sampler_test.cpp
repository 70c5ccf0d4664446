#include "generate/sampler.h"

#include <cmath>
#include <limits>

#include "generate/stop_filter.h"
#include "support/bad_input.h"

namespace whelp {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// Draws from probabilities 0.1, 0.4, 0.2, 0.3 and a huge padded logit, and compares with `weights` by chi-square.
void expect_distribution(const SamplerOptions& options, const std::vector<double>& weights) {
  constexpr int kDraws = 20'000;
  constexpr double kOneInAThousand = 16.27;  // for three degrees of freedom
  const std::vector<float> logits{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F), 100};
  Sampler sampler(options, 4);
  std::vector<double> counts(4);
  for (int draw = 0; draw < kDraws; ++draw) ++counts.at(sampler.draw(logits));

  double chi_square = 0;
  for (size_t id = 0; id < 4; ++id) {
    const double expected = kDraws * weights[id] / (weights[0] + weights[1] + weights[2] + weights[3]);
    EXPECT_EQ(counts[id] == 0, expected == 0) << id;
    if (expected > 0) chi_square += std::pow(counts[id] - expected, 2) / expected;
  }
  EXPECT_LT(chi_square, kOneInAThousand);
}

TEST(Sampler, FollowsTheDistribution) {
  expect_distribution({}, {1, 4, 2, 3});
  expect_distribution({.temperature = 0.5}, {1, 16, 4, 9});
  expect_distribution({.temperature = 1e30}, {1, 1, 1, 1});
  expect_distribution({.top_k = 2}, {0, 4, 0, 3});
  expect_distribution({.top_k = 1'000'000}, {1, 4, 2, 3});
  expect_distribution({.top_p = 0.75}, {0, 4, 2, 3});
  expect_distribution({.top_k = 3, .top_p = 0.75}, {0, 4, 0, 3});
}

TEST(Sampler, IsGreedyAtTheExtremes) {
  for (const SamplerOptions& options : std::vector<SamplerOptions>{
           {.temperature = 0}, {.temperature = 1e-8}, {.top_p = 1e-12}, {.top_p = 0}, {.top_k = 1}}) {
    expect_distribution(options, {0, 1, 0, 0});
    EXPECT_EQ(Sampler(options, 3).draw(std::vector<float>{2, 2, 2}), 0);
  }
}

TEST(Sampler, RefusesBadOptionsAndBadLogits) {
  EXPECT_TRUE(refuses([] { Sampler({.temperature = -1}, 2); }, {"--temperature"}));
  EXPECT_TRUE(refuses([] { Sampler({.temperature = kNan}, 2); }, {"--temperature"}));
  EXPECT_TRUE(refuses([] { Sampler({.top_k = -1}, 2); }, {"--top-k"}));
  EXPECT_TRUE(refuses([] { Sampler({.top_p = 1.5}, 2); }, {"--top-p"}));
  Sampler sampler({}, 2);
  for (const auto& logits :
       std::vector<std::vector<float>>{{0, kNan}, {kNan, 0}, {kInfinity, 0}, {-kInfinity, -kInfinity}}) {
    EXPECT_TRUE(refuses<Error>([&] { sampler.draw(logits); }, {"NaN"}));
  }
  EXPECT_EQ(sampler.draw(std::vector<float>{-kInfinity, 0, kNan}), 1);
}

TEST(StopFilter, HoldsBackOnlyWhatMayStillMatch) {
  const std::vector<std::string> stops{"aab", "END"};
  StopFilter filter(stops);
  EXPECT_EQ(filter.push("xa"), "x");
  EXPECT_EQ(filter.push("aa"), "a");
  EXPECT_EQ(filter.push("E"), "aa");
  EXPECT_EQ(filter.push("N"), "");
  EXPECT_EQ(StopFilter(filter).finish(), "EN");
  EXPECT_FALSE(filter.stopped());
  EXPECT_EQ(filter.push("d ENDaab"), "ENd ");
  EXPECT_TRUE(filter.stopped());
  EXPECT_EQ(filter.finish(), "");
}

}  // namespace
}  // namespace whelp
