#include <array>

#include "api/on_every_device.h"
#include "whelp/optimizer.h"

namespace whelp::testing {
namespace {

using enum ElementType;

TEST(ForeignMemory, IsChangedInPlaceAndCompiledForOnce) {
  const DeviceHandle device({.device = "cpu"});
  std::array values{7.0F, 24.0F, 32.0F, 7.0F};
  for (int round = 0; round < 3; ++round) {
    const Tensor middle = Tensor::wrap(device, f32, {2}, &values[1]);
    EXPECT_EQ(middle.data(), &values[1]);
    unscale_clip(middle, 0, 2);
    EXPECT_EQ(Internals::of(device).programs.size(), 1);
  }
  EXPECT_EQ(values, (std::array{7.0F, 3.0F, 4.0F, 7.0F}));
}

TEST(ForeignMemory, OldAddressesAreForgottenWithTheirPrograms) {
  const DeviceHandle device({.device = "cpu"});
  std::vector<float> values(40000);
  const Tensor held = Tensor::wrap(device, f32, {2}, values.data());
  unscale_clip(held, 1);
  unscale_clip(Tensor::wrap(device, f32, {3}, values.data()), 1);
  for (float& value : values) Tensor::wrap(device, f32, {1}, &value);
  EXPECT_EQ(Internals::of(device).programs.size(), 1);
}

TEST(ForeignMemory, OptimizersShareAGivenState) {
  const DeviceHandle device({.device = "cpu"});
  float weight = 0;
  float momentum = 2;
  int32_t count = 1;
  const OptimizerOptions options{.group_rules = {AdamWRule{}, SgdRule{.momentum = 0.5}},
                                 .state = {{"sgd.m.w", Tensor::wrap(device, f32, {1}, &momentum)},
                                           {"sgd.count.1", Tensor::wrap(device, i32, {1}, &count)}}};
  const Tensor wrapped = Tensor::wrap(device, f32, {1}, &weight);
  for (float gradient : {3.0F, 4.0F}) {
    Optimizer optimizer(
        {{.name = "w", .weight = wrapped, .gradient = Tensor::wrap(device, f32, {1}, &gradient), .group = 1}}, options);
    optimizer.step(std::array{1.0, 0.5});
  }
  EXPECT_EQ(weight, -5);
  EXPECT_EQ(momentum, 6);
  EXPECT_EQ(count, 3);

  const LearnedTensor other{"other", wrapped, Tensor::zeros(device, f32, {1})};
  EXPECT_TRUE(refuses([&] { return Optimizer({other}, options); }, {"no state named", "sgd.count.1"}));
}

}  // namespace
}  // namespace whelp::testing
