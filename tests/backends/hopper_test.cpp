#include <fmt/format.h>
#include <gtest/gtest.h>

#include "backends/cases.h"
#include "support/devices.h"

// Hopper's persistent kernels go round their rings only at sizes that the reference would take minutes for. So here
// they meet the same GPU's other kernels, which the parity tests hold to the reference.

namespace whelp::testing {
namespace {

class Hopper : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!device_ || !device_->fusions().contains(Fusion::projections)) GTEST_SKIP() << "this machine has no Hopper GPU";
  }

  /// The baseline is the unfused graph. Attention and integer matmuls leave Hopper's kernels only if it is portable.
  void compare(const Case& test, double tolerance, const DeviceOptions& baseline = {.deterministic = true}) {
    Trial trial(test, {DType::bf16, DType::bf16});
    const Results fused = trial.run(*device_, true);
    for (const auto& [name, values] : trial.run(*open_device("cuda", baseline), false)) {
      EXPECT_LE(relative_error(fused.at(name), values), tolerance) << test.name << ' ' << name;
    }
    EXPECT_TRUE(trial.run(*device_, true) == fused) << test.name << " differs from run to run";
  }

 private:
  /// It takes the first candidate of a race, which is Hopper's.
  std::unique_ptr<Device> device_ = Target{"cuda", "cuda", {.deterministic = true}}.open();
};

TEST_F(Hopper, Attention) {
  for (const Case& test : large_attention_cases()) compare(test, 6e-3, {.portable = true});
}

TEST_F(Hopper, Projections) {
  for (const Case& test : large_projection_cases()) compare(test, 6e-3, {.portable = true});
}

TEST_F(Hopper, StackedMlps) {
  for (const Case& test : large_stacked_cases()) compare(test, 1e-2, {.portable = true});
}

TEST_F(Hopper, Experts) {
  for (const Case& test : large_expert_cases()) compare(test, 1e-2, {.portable = true});
}

Case mlp(bool in_fp8, bool flipped) {
  return {fmt::format("mlp{}{}", in_fp8 ? "_fp8" : "", flipped ? "_flipped" : ""), [=](Trial& t) {
            const auto linear = [&](Value x, int64_t outputs) {
              const Shape shape = flipped ? Shape{outputs, x.columns()} : Shape{x.columns(), outputs};
              const Value weight = in_fp8 ? t.hidden_weight(shape, {0, 0.03}) : t.weight(shape, {0, 0.03});
              return matmul(x, weight, {.transpose_b = flipped, .bias = t.weight({outputs})});
            };
            return linear(gelu(linear(t.activation({1301, 1008}), 4240)), 1008);
          }};
}

TEST_F(Hopper, GeluMatmuls) {
  for (const bool flipped : {false, true}) compare(mlp(false, flipped), 6e-3);
}

/// Two roundings to bf16 alone would be 2.3e-3 apart.
TEST_F(Hopper, Fp8SumsOfTheLongestFusedMatmul) {
  compare({"fp8_sums",
           [](Trial& t) {
             const Value x = t.activation({300, op::Fp8MatmulToFp8::kMaxTerms});
             const Value y = matmul(x, t.hidden_weight({x.columns(), 256}, {0, 0.03}));
             t.observe(y);
             // This one makes GELU end in a cast, and its result is 0.
             t.observe(matmul(gelu(y), t.hidden_weight({256, 16}, {0, 0})));
             return Value{};
           }},
          2.3e-3);
}

/// The unfused kernels round GELU to bf16 before they cast it, which flips some codes.
TEST_F(Hopper, Fp8Matmuls) { compare(mlp(true, false), 3e-2); }

}  // namespace
}  // namespace whelp::testing
