#include <gtest/gtest.h>

#include <cstdlib>

#include "backends/cases.h"
#include "graph/neuron_functions.h"
#include "support/devices.h"

// Without VNNI, byte products are added in pairs in 16 bits, which saturate unless the kernels take care.

namespace whelp::testing {
namespace {

/// The largest terms there are, with weights on both sides of the limit of the 16-bit sums.
Cases extreme_sums() {
  Cases cases;
  for (const double weight : {1, -1, 2, -2, 127, -127}) {
    for (const int offset : {0, 128}) {
      const auto build = [=](Trial& t) {
        const auto filled = [&](const Shape& shape, double code) {
          const TensorType type{DType::i8, shape};
          return t.input(type, std::vector<double>(type.elements(), code));
        };
        t.observe(integer_matmul({filled({5, 1028}, 127)}, {filled({38, 1028}, weight)}, {2, offset}, DType::i32));
        return Value{};
      };
      cases.push_back({"integer_sums_of_" + std::to_string(weight), build});
    }
  }
  return cases;
}

/// Ternary but for one weight, so that one matmul takes both kinds of sum.
Case mixed_sums() {
  return {"integer_sums_mixed", [](Trial& t) {
            const TensorType a{DType::i8, {70, 776}};
            const TensorType b{DType::i8, {300, 776}};
            std::vector<double> weights = t.random_integers(b.elements(), -1, 1);
            weights[300] = 127;
            const Value x = t.input(a, t.random_integers(a.elements(), -128, 127));
            t.observe(integer_matmul({x}, {t.input(b, weights)}, {1, 128}, DType::i32));
            return Value{};
          }};
}

void expect_exact_sums(Device& device, const Cases& cases) {
  const auto reference = open_device("reference");
  for (const Case& test : cases) {
    if (!test.name.starts_with("integer_sums")) continue;
    Trial trial(test, {DType::f32, DType::f32});
    EXPECT_TRUE(trial.run(device, false) == trial.run(*reference, false)) << test.name;
  }
}

Cases hard_cases() {
  Cases cases = extreme_sums();
  cases.push_back(mixed_sums());
  return cases;
}

TEST(CpuIntegers, NeverSaturate) {
  for (const bool portable : {false, true})
    expect_exact_sums(*open_device("cpu", {.portable = portable}), hard_cases());
}

// The limit is read once, so this takes a process of its own.
TEST(CpuIntegersDeathTest, AreExactWhenHeldToAvx2) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto check = [] {
    setenv("ONEDNN_MAX_CPU_ISA", "AVX2", 1);  // NOLINT(concurrency-mt-unsafe)
    const auto device = open_device("cpu");
    EXPECT_FALSE(device->info().features.front().starts_with("AVX3"));
    expect_exact_sums(*device, hard_cases());
    expect_exact_sums(*device, code_cases());
    std::_Exit(HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(check(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace whelp::testing
