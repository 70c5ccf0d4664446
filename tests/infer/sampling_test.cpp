#include "core/sampling.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "core/arithmetic.h"
#include "device/runtime.h"
#include "graph/functions.h"
#include "support/on_every_target.h"

namespace whelp {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

class SampledTokens : public testing::OnEveryTarget {
 protected:
  /// Each row has a key of its own, and each run the next position. The last logit is padding. `seen` is the first word
  /// of each row's bits.
  std::vector<int32_t> sample_tokens(const std::vector<float>& logits, Sampling sampling, int64_t rows, int runs,
                                     int seen = 0) {
    const int64_t classes = std::ssize(logits) - 1;
    const VariableName seen_name{Role::cache, "seen"};
    HostTensor bits = HostTensor::zeros({DType::i32, {rows, ceil_div(classes, 32)}});
    Graph graph;
    const Value given = graph.input("logits", {DType::f32, {rows, classes + 1}});
    const Value settings = graph.input("settings", {DType::i32, {rows, kSamplingWords}});
    const Value positions = graph.variable({Role::cache, "positions"}, {DType::i32, {rows}});
    graph.output("tokens", sample(given, settings, positions, graph.variable(seen_name, bits.type), classes));
    Runtime runtime(device());
    Executable executable = runtime.load(Plan(device(), std::move(graph)));

    std::vector<float> all_logits;
    std::vector<Sampling> all_settings;
    for (int64_t row = 0; row < rows; ++row, ++sampling.key_low) {
      all_logits.insert(all_logits.end(), logits.begin(), logits.end());
      all_settings.push_back(sampling);
      bits.as<int32_t>()[row * bits.type.columns()] = seen;
    }
    executable.write<float>("logits", all_logits);
    executable.write<Sampling>("settings", all_settings);
    std::vector<int32_t> tokens;
    for (int run = 0; run < runs; ++run) {
      runtime.write(seen_name, bits);
      executable.run();
      const HostTensor sampled = executable.read("tokens").wait();
      tokens.insert(tokens.end(), sampled.as<int32_t>().begin(), sampled.as<int32_t>().end());
    }
    return tokens;
  }

  static double chi_square(const std::vector<int32_t>& tokens, const std::vector<double>& weights) {
    std::vector<double> counts(weights.size());
    for (const int32_t token : tokens) ++counts.at(token);
    const double total = std::reduce(weights.begin(), weights.end());
    double sum = 0;
    for (size_t id = 0; id < weights.size(); ++id) {
      const double expected = static_cast<double>(tokens.size()) * weights[id] / total;
      EXPECT_EQ(counts[id] == 0, expected == 0) << id;
      if (expected > 0) sum += std::pow(counts[id] - expected, 2) / expected;
    }
    return sum;
  }

  /// From probabilities 0.1, 0.4, 0.2 and 0.3.
  void expect_distribution(const Sampling& sampling, const std::vector<double>& weights, int seen = 0) {
    constexpr double kOneInAThousand = 16.27;  // for three degrees of freedom
    const std::vector<float> logits{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F), 100};
    EXPECT_LT(chi_square(sample_tokens(logits, sampling, 50, device().info().is_slow ? 40 : 400, seen), weights),
              kOneInAThousand);
  }
};

TEST_P(SampledTokens, FollowTheDistribution) {
  expect_distribution({}, {1, 4, 2, 3});
  expect_distribution({.temperature = 0.5}, {1, 16, 4, 9});
  expect_distribution({.temperature = 1e30F}, {1, 1, 1, 1});
  expect_distribution({.top_k = 2}, {0, 4, 0, 3});
  expect_distribution({.top_k = 1'000'000}, {1, 4, 2, 3});
  expect_distribution({.top_p = 0.75}, {0, 4, 2, 3});
  expect_distribution({.top_k = 3, .top_p = 0.75}, {0, 4, 0, 3});
  expect_distribution({.min_p = 0.45F}, {0, 4, 2, 3});
  expect_distribution({.repetition_penalty = 2}, {1, 1.6, 2, 3}, 0b10);
}

TEST_P(SampledTokens, FollowALongTail) {
  constexpr double kOneInAThousand = 148.23;  // for 99 degrees of freedom
  std::vector<double> weights(100);
  std::vector<float> logits(101, 100);
  for (int id = 0; id < 100; ++id) {
    weights[id] = 1.0 / (1 + id * 37 % 100);
    logits[id] = static_cast<float>(std::log(weights[id]));
  }
  EXPECT_LT(chi_square(sample_tokens(logits, {.key_high = 7}, 10, 1000), weights), kOneInAThousand);
}

TEST_P(SampledTokens, AreGreedyAtTheExtremes) {
  for (const Sampling& sampling : std::vector<Sampling>{
           {.temperature = 0}, {.temperature = 1e-6F}, {.top_p = 1e-12F}, {.top_p = 0}, {.top_k = 1}, {.min_p = 1}}) {
    EXPECT_EQ(sample_tokens({1, 2, 1.9F, 100}, sampling, 30, 1), std::vector(30, 1));
  }
  EXPECT_EQ(sample_tokens({1, 2, 2, 100}, {.temperature = 0}, 1, 1), std::vector{1});
}

TEST_P(SampledTokens, ReportBrokenLogits) {
  for (const Sampling& sampling : std::vector<Sampling>{{}, {.temperature = 0}, {.top_k = 1, .top_p = 0.5}}) {
    for (const auto& logits :
         std::vector<std::vector<float>>{{0, kNan, 0}, {kNan, 0, 0}, {kInfinity, 0, 0}, {-kInfinity, -kInfinity, 0}}) {
      EXPECT_EQ(sample_tokens(logits, sampling, 1, 1), std::vector{op::Sample::kBroken});
    }
    EXPECT_EQ(sample_tokens({-kInfinity, 0, kNan}, sampling, 1, 1), std::vector{1});
  }
}

WHELP_RUN_ON_EVERY_TARGET(SampledTokens);
INSTANTIATE_TEST_SUITE_P(Plain, SampledTokens, ::testing::Values(testing::Target{"reference", "reference"}),
                         [](const auto& target) { return target.param.label; });

}  // namespace
}  // namespace whelp
