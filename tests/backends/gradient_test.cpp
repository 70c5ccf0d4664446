#include <gtest/gtest.h>

#include <numeric>

#include "backends/cases.h"
#include "support/devices.h"

namespace whelp::testing {
namespace {

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// The slope of ⟨seed, y⟩ along a direction of one source, by central differences.
double measured_slope(Trial& trial, Device& device, const std::string& source, const std::vector<double>& direction) {
  constexpr double kStep = 1e-5;
  const std::vector<double> origin = trial.data(source);
  const auto value_at = [&](double distance) {
    for (size_t i = 0; i < origin.size(); ++i) trial.data(source)[i] = origin[i] + distance * direction[i];
    return dot(trial.run(device, false).at("y"), trial.data("seed"));
  };
  const double rise = value_at(kStep) - value_at(-kStep);
  trial.data(source) = origin;
  return rise / (2 * kStep);
}

TEST(GradientRules, MatchFiniteDifferences) {
  const auto reference = open_device("reference");
  int checked = 0;
  for (const Case& test : all_cases()) {
    Trial trial(test, {});
    if (!trial.graph().outputs.contains("y")) continue;
    const Results results = trial.run(*reference, false);
    for (const std::string& source : trial.sources()) {
      const std::vector<double>& gradient = results.at("d" + source);
      const std::vector<double> direction = trial.random_normal(std::ssize(gradient), {0, 1});
      // Along a standard normal direction, the slope's own spread is the gradient's norm.
      EXPECT_NEAR(dot(gradient, direction), measured_slope(trial, *reference, source, direction),
                  1e-6 * std::sqrt(dot(gradient, gradient)) + 1e-9)
          << test.name << ' ' << source;
      ++checked;
    }
  }
  EXPECT_GT(checked, 100);
}

}  // namespace
}  // namespace whelp::testing
