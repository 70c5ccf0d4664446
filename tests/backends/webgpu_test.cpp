#include <gtest/gtest.h>

#include <algorithm>
#include <limits>

#include "backends/trial.h"
#include "device/runtime.h"
#include "support/devices.h"

namespace whelp::testing {
namespace {

/// Large enough for the tuned tile in all three products, with ragged edges.
Value large_product(Trial& t) {
  const Value x = t.activation({516, 520});
  return matmul(x, t.weight({520, 524}));
}

TEST(WebGpu, EveryTileGivesTheSameBits) {
  const Case test{"", large_product};
  Trial trial(test, {DType::f32, DType::f32});
  const auto device = open_device("webgpu", {.portable = true});
  const Results timed = trial.run(*device, true);
  for (const auto& [name, values] : Trial(test, {DType::f64, DType::f32}).run(*open_device("reference"), false)) {
    EXPECT_LE(relative_error(timed.at(name), values), 2e-5) << name;
  }

  ASSERT_EQ(device->tuning().picks.size(), 1U);
  std::string& pick = device->tuning().picks.begin()->second;
  for (const char* tile : {"64x64 in 8x8", "128x128 in 8x8", "64x64 in 8x4", "64x64 in 4x4"}) {
    pick = tile;
    EXPECT_TRUE(trial.run(*device, true) == timed) << tile;
    EXPECT_EQ(pick, tile);
  }
}

TEST(WebGpu, AnInvalidCallIsAnErrorAndTheDeviceLivesOn) {
  const auto device = open_device("webgpu", {.portable = true});
  EXPECT_THROW(device->allocate(device->info().max_buffer_bytes + 4, {}), Error);
  const auto buffer = device->allocate(8, std::byte{7});
  EXPECT_THROW(device->write({buffer.get(), 0}, std::vector<std::byte>(12)), Error);
  EXPECT_THROW(device->read({buffer.get(), 0}, 12), Error);
  EXPECT_EQ(device->read({buffer.get(), 0}, 8)->wait(), std::vector(8, std::byte{7}));
}

TEST(WebGpu, WritesAndReadsPartsOfWords) {
  const auto device = open_device("webgpu", {.portable = true});
  std::vector expected(270, std::byte{7});
  const auto buffer = device->allocate(std::ssize(expected), expected[0]);
  for (const auto& [offset, size] : {std::pair{0, 2}, {6, 2}, {250, 12}, {264, 6}}) {
    const std::span part = std::span(expected).subspan(offset, size);
    std::ranges::generate(part, [next = offset]() mutable { return static_cast<std::byte>(++next); });
    device->write({buffer.get(), offset}, part);
    EXPECT_TRUE(std::ranges::equal(device->read({buffer.get(), offset}, size)->wait(), part)) << offset;
  }
  EXPECT_EQ(device->read({buffer.get(), 0}, std::ssize(expected))->wait(), expected);
}

TEST(WebGpu, F16RoundsToEvenAndOverflowsToInfinity) {
  const auto device = open_device("webgpu");
  if (device->info().precisions.back() != DType::f16) GTEST_SKIP() << "this adapter has no f16";
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  // One at a time, and in vectors.
  for (const int64_t size : {9, 12}) {
    const auto padded = [&](std::vector<double> values) {
      values.resize(size);
      return values;
    };
    const Case test{"", [&](Trial& t) {
                      const TensorType type{DType::f16, {size}};
                      const Value a =
                          t.input(type, padded({NAN, 2048, 2048, 2048, 65504, 65504, -65504, kInfinity, 0x1p-24}));
                      t.observe(a + t.input(type, padded({1, 1, 1.5, 3, 15, 16, -65504, -1, 0x1p-23})));
                      return Value{};
                    }};
    const std::vector<double> sums = Trial(test, {DType::f16, DType::f16}).run(*device, true).at("observed0");
    EXPECT_EQ(relative_error(sums, padded({NAN, 2048, 2050, 2052, 65504, kInfinity, -kInfinity, kInfinity, 0x3p-24})),
              0);
  }
}

TEST(WebGpu, ClipsFortyMillionElementsAtDefaultLimits) {
  constexpr int64_t kCount = 40'000'000;
  const auto device = open_device("webgpu", {.portable = true});
  const VariableName name{Role::gradient, "g"};
  Graph graph;
  const std::array gradients{graph.variable(name, {DType::f32, {kCount}})};
  const Verdict verdict = gradient_clip(gradients, 1, {});
  graph.output("norm", verdict.norm);
  scale_in_place(verdict.factor, gradients);
  Runtime runtime(*device);
  Executable executable = runtime.load(Plan(*device, graph, {}));

  HostTensor tensor = HostTensor::zeros({DType::f32, {kCount}});
  std::ranges::fill(tensor.as<float>(), 0.5F);
  tensor.as<float>().back() = 3000;
  runtime.write(name, tensor);
  executable.run();
  const double norm = std::sqrt(0.25 * (kCount - 1) + 9e6);
  EXPECT_NEAR(executable.read("norm").wait().values()[0], norm, 1e-5 * norm);
  tensor = runtime.read(name, {kCount});
  const std::span<const float> clipped = tensor.as<float>();
  EXPECT_NEAR(clipped.back(), 3000 / norm, 1e-5);
  EXPECT_NEAR(clipped.front() * norm, 0.5, 1e-5);
  EXPECT_EQ(std::ranges::count(clipped, clipped.front()), kCount - 1);
}

TEST(WebGpu, CanBeOpenedAgainAndAgain) {
  for (int i = 0; i < 15; ++i) ASSERT_EQ(open_device("webgpu")->info().id, "webgpu:0");
}

TEST(WebGpu, RefusesATypeThatItLacks) {
  EXPECT_THROW(Trial({"", large_product}, {DType::bf16, DType::bf16}).run(*open_device("webgpu"), true), Error);
  const auto portable = open_device("webgpu", {.portable = true});
  EXPECT_EQ(portable->info().precisions, std::vector{DType::f32});
  EXPECT_THROW(Trial({"", large_product}, {DType::f16, DType::f16}).run(*portable, true), Error);
}

}  // namespace
}  // namespace whelp::testing
