#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "backends/trial.h"
#include "support/devices.h"

// What the shared cases of blocks are too small for. The oracle is the device's own matmul of floats.

namespace whelp::testing {
namespace {

/// Each output is one way to multiply by the blocks, or by their floats.
Results multiply(Device& device, DType type, DType dtype, int64_t m, int64_t n, int64_t k, bool as_floats) {
  const auto build = [=](Trial& t) {
    const Value matrix = t.blocks({type, {n, k}}, 0.05);
    const auto product = [&](Value x, const op::QuantizedMatmul& how) {
      t.observe(as_floats ? matmul(x, dequantize_blocks({matrix}, dtype), {.transpose_b = !how.transposed})
                          : quantized_matmul(x, matrix, how));
    };
    // Rounding changes none of these, and their products are the largest that 16 bits may have to hold.
    std::vector<double> codes = t.random_integers(m * k, -127, 127);
    for (size_t i = 0; i < codes.size(); i += 16) codes[i] = codes[i + 1] = 127;
    const Value x = t.input({dtype, {m, k}}, codes);
    product(x, {.may_round = true});
    product(x, {});
    product(t.frozen_weight({dtype, {m, n}}, {}), {.transposed = true});
    return Value{};
  };
  return Trial({"products", build}, {dtype, dtype}).run(device, false);
}

void expect_like_floats(Device& device, DType type, DType dtype, int64_t m, int64_t n, int64_t k) {
  const Results actual = multiply(device, type, dtype, m, n, k, false);
  for (const auto& [name, expected] : multiply(device, type, dtype, m, n, k, true)) {
    EXPECT_LE(relative_error(actual.at(name), expected), dtype == DType::f32 ? 2e-5 : 1e-2)
        << format_as(type) << ' ' << format_as(dtype) << ' ' << m << 'x' << n << 'x' << k << ' ' << name;
  }
}

void expect_long_rows_like_floats(Device& device) {
  for (const DType type : kBlockTypes) {
    for (const int64_t m : {2, 7}) expect_like_floats(device, type, DType::f32, m, 35, 1024 + block_of(type));
  }
}

TEST(CpuLowBit, RowsAreCutIntoStretches) { expect_long_rows_like_floats(*open_device("cpu")); }

TEST(CpuLowBit, ResultsAreCutIntoRectangles) {
  const auto device = open_device("cpu", {.threads = 3});
  for (const DType dtype : {DType::f32, DType::bf16}) {
    expect_like_floats(*device, DType::q5_0, dtype, 515, 131, 160);
    expect_like_floats(*device, DType::q4_k, dtype, 9, 531, 768);
  }
}

TEST(CpuLowBit, RoundingHidesNoNan) {
  constexpr int64_t kColumns = 64;
  for (const int64_t rows : {2, 6}) {
    const auto build = [=](Trial& t) {
      std::vector<double> x(rows * kColumns);
      x[kColumns - 3] = std::numeric_limits<double>::quiet_NaN();
      return quantized_matmul(t.input({DType::f32, {rows, kColumns}}, x), t.blocks({DType::q4_0, {1, kColumns}}, 1),
                              {.may_round = true});
    };
    const std::vector<double> y =
        Trial({"nan", build}, {DType::f32, DType::f32}).run(*open_device("cpu"), false).at("y");
    EXPECT_TRUE(std::isnan(y[0]));
    EXPECT_EQ(std::ranges::count(y, 0), rows - 1);
  }
}

// The limit is read once, so this takes a process of its own.
TEST(CpuLowBitDeathTest, IsRightWhenHeldToAvx2) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto check = [] {
    setenv("ONEDNN_MAX_CPU_ISA", "AVX2", 1);  // NOLINT(concurrency-mt-unsafe)
    expect_long_rows_like_floats(*open_device("cpu"));
    std::_Exit(HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(check(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace whelp::testing
