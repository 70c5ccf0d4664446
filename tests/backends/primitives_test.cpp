#include <array>
#include <cmath>
#include <limits>

#include "backends/trial.h"
#include "support/on_every_target.h"

// Known answers, since the reference gets its formulas from the same pass as the others.

namespace whelp::testing {
namespace {

class Primitives : public OnEveryTarget {
 protected:
  std::vector<double> result_of(const std::function<Value(Trial&)>& build) {
    const Case test{"", [&](Trial& t) {
                      t.observe(build(t));
                      return Value{};
                    }};
    return Trial(test, {DType::f32, DType::f32}).run(device(), true).at("observed0");
  }
  static Value matrix(Trial& t) { return t.input({DType::f32, {2, 3}}, {1, 2, 3, 6, 5, 4}); }
};

TEST_P(Primitives, SliceAndConcatenateColumns) {
  const auto swapped = [](Trial& t) {
    const Value x = matrix(t);
    return concat(std::array{-slice(x, 2, 1), slice(x, 0, 2), constant(x.graph(), {DType::f32, {2, 1}}, 9)});
  };
  EXPECT_EQ(result_of(swapped), std::vector<double>({-3, 1, 2, 9, -4, 6, 5, 9}));
}

TEST_P(Primitives, BroadcastRowsAndColumns) {
  const auto mixed = [](Trial& t) {
    const Value x = matrix(t);
    return (row_max(x) - x) * t.input({DType::f32, {3}}, {1, 10, 100}) + row_sum(x);
  };
  EXPECT_EQ(result_of(mixed), std::vector<double>({8, 16, 6, 15, 25, 215}));
}

TEST_P(Primitives, StopGradientHandsOnTheValueAlone) {
  const Case test{"", [](Trial& t) {
                    const Value x = t.activation({2, 3});
                    return x + stop_gradient(x * 3);
                  }};
  Trial trial(test, {DType::f32, DType::f32});
  const Results results = trial.run(device(), true);
  EXPECT_EQ(results.at("d" + trial.sources()[0]), trial.data("seed"));
  EXPECT_NEAR(results.at("y")[0], 4 * trial.data(trial.sources()[0])[0], 1e-5);
}

TEST_P(Primitives, APowerOfZeroHasNoSlopeEvenAtZero) {
  const Case test{"", [](Trial& t) {
                    const Value x = t.activation({3});
                    return pow(x, 0) + pow(x, t.input(x.type(), {0, 0, 0}));
                  }};
  Trial trial(test, {DType::f32, DType::f32});
  trial.data(trial.sources()[0]) = {-1, 0, 1};
  EXPECT_EQ(trial.run(device(), true).at("d" + trial.sources()[0]), std::vector<double>(3));
}

/// A run that has diverged must not look healthy.
TEST_P(Primitives, KeepANan) {
  if (GetParam().device == "webgpu") GTEST_SKIP() << "WGSL may assume that there is none";
  for (const ScalarInfo& info : scalar_functions()) {
    if (info.function == Scalar::greater) continue;
    const std::vector<double> results = result_of([&](Trial& t) {
      const Value x = t.input({DType::f32, {1}}, {std::numeric_limits<double>::quiet_NaN()});
      std::vector<ValueOrNumber> arguments(info.arguments, info.function == Scalar::where ? ValueOrNumber(x) : 0.5);
      arguments.front() = x;
      return apply_scalar(info.function, arguments);
    });
    EXPECT_TRUE(std::isnan(results[0])) << info.name;
  }
}

WHELP_RUN_ON_EVERY_TARGET(Primitives);

}  // namespace
}  // namespace whelp::testing
