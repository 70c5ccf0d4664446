#include <gtest/gtest.h>

#include "backends/trial.h"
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

TEST(WebGpu, CanBeOpenedAgainAndAgain) {
  for (int i = 0; i < 15; ++i) ASSERT_EQ(open_device("webgpu")->info().id, "webgpu:0");
}

TEST(WebGpu, RefusesATypeThatItLacks) {
  EXPECT_THROW(Trial({"", large_product}, {DType::bf16, DType::bf16}).run(*open_device("webgpu"), true), Error);
}

}  // namespace
}  // namespace whelp::testing
