#include <gtest/gtest.h>

#include "backends/cases.h"
#include "support/devices.h"

// The CPU has no precision f16 or f64, so the parity tests leave out the few operations that take those types.

namespace whelp::testing {
namespace {

void compare(const Case& test, DType dtype, double tolerance) {
  Trial trial(test, {DType::f32, dtype});
  const Results expected = trial.run(*open_device("reference"), false);
  for (const bool portable : {false, true}) {
    const Results actual = trial.run(*open_device("cpu", {.portable = portable, .threads = 3}), false);
    for (const auto& [name, values] : expected) {
      EXPECT_LE(relative_error(actual.at(name), values), tolerance) << test.name << ' ' << name << ' ' << portable;
    }
  }
}

TEST(CpuTypes, ClipsInF16AndF64) {
  for (const Case& test : clip_cases()) {
    compare(test, DType::f16, 1e-3);
    compare(test, DType::f64, 2e-7);  // one gradient is f32
  }
}

TEST(CpuTypes, KeepsTheDigitsAndTheRangeOfF64) {
  for (const double deviation : {1e-100, 1.0, 1e100, 1e200}) {
    const auto build = [=](Trial& t) {
      const std::vector<Value> gradients{t.variable({DType::f64, {20011}}, t.random_normal(20011, {0, deviation}))};
      const Clipping clipping = gradient_clip(gradients, 1, t.input({DType::f32, {1}}, {3}));
      t.observe(clipping.norm);
      t.observe(clipping.found_inf);
      scale_in_place(clipping.factor, gradients);
      return Value{};
    };
    compare({"f64", build}, DType::f64, 1e-13);
  }
}

TEST(CpuTypes, RoundsWeightsIntoF16Copies) {
  for (const Case& test : optimizer_cases()) {
    if (test.name.ends_with("_unscaled")) compare(test, DType::f16, 1e-4);
  }
}

}  // namespace
}  // namespace whelp::testing
