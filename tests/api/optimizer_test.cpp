#include <cmath>
#include <limits>

#include "api/on_every_device.h"

// tests/python/test_optimizers.py checks the rules' numbers.

namespace whelp::testing {
namespace {

using enum ElementType;
using Snapshot = std::map<std::string, std::vector<std::byte>>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::vector<UpdateRule> all_rules() {
  return {AdamWRule{}, SgdRule{.momentum = 0.9, .dampening = 0.5}, AdagradRule{}, LambRule{}, MuonRule{}};
}

Snapshot snapshot(const std::vector<LearnedTensor>& tensors, const Optimizer& optimizer) {
  Snapshot all;
  for (const LearnedTensor& tensor : tensors) all[tensor.name] = tensor.weight.read_bytes();
  for (const auto& [name, tensor] : optimizer.state()) all[name] = tensor.read_bytes();
  return all;
}

class Optimizers : public OnEveryDevice {
 protected:
  [[nodiscard]] std::vector<LearnedTensor> make_model(uint64_t seed) const {
    return {{"matrix", gaussian({9, 5}, seed), gaussian({9, 5}, 1), {}, 0.1, HiddenMatrix::outputs_by_inputs},
            {"nothing", gaussian({0, 3}, seed), gaussian({0, 3}, 2)},
            {"bias", gaussian({7}, seed), gaussian({7}, 3)}};
  }

  static void take_steps(Optimizer& optimizer, const std::vector<LearnedTensor>& tensors, int first, int end) {
    for (int step = first; step < end; ++step) {
      for (const LearnedTensor& tensor : tensors) {
        std::vector<float> values(tensor.gradient.elements());
        Random(step).fill_normal(values, 0, 10);
        tensor.gradient.write(values);
      }
      optimizer.step(0.01);
    }
  }
};

TEST_P(Optimizers, StateThatIsWrittenBackResumesBitForBit) {
  for (const UpdateRule& rule : all_rules()) {
    const OptimizerOptions options{rule, 5, LossScaling{.initial_scale = 4, .growth_interval = 2}};
    const std::vector tensors = make_model(10);
    Optimizer optimizer(tensors, options);
    take_steps(optimizer, tensors, 0, 3);
    const Snapshot saved = snapshot(tensors, optimizer);
    take_steps(optimizer, tensors, 3, 6);

    const std::vector others = make_model(11);
    Optimizer resumed(others, options);
    for (const LearnedTensor& tensor : others) tensor.weight.write_bytes(saved.at(tensor.name));
    for (const auto& [name, tensor] : resumed.state()) tensor.write_bytes(saved.at(name));
    take_steps(resumed, others, 3, 6);
    EXPECT_EQ(snapshot(others, resumed), snapshot(tensors, optimizer)) << "rule " << rule.index();
    EXPECT_NE(others[0].weight.read_bytes(), saved.at("matrix"));
    EXPECT_EQ(number_in(resumed.loss_scale()), 32);
  }
}

TEST_P(Optimizers, AnOverflowChangesOnlyTheScale) {
  for (const UpdateRule& rule : all_rules()) {
    const std::vector tensors = make_model(10);
    Optimizer optimizer(tensors, {.rule = rule, .loss_scale = LossScaling{.initial_scale = 2}});
    take_steps(optimizer, tensors, 0, 2);
    Snapshot before = snapshot(tensors, optimizer);
    tensors[2].gradient.write(std::vector<float>{0, 0, 0, 0, 0, 0, kInfinity});
    for (int step = 0; step < 2; ++step) {
      EXPECT_EQ(number_in(optimizer.step(0.01).found_inf), 1);
      EXPECT_EQ(number_in(optimizer.loss_scale()), 1);
    }
    Snapshot after = snapshot(tensors, optimizer);
    for (const char* name : {"loss_scale", "steps_without_overflow"})
      EXPECT_NE(before.extract(name).mapped(), after.extract(name).mapped());
    EXPECT_EQ(after, before) << "rule " << rule.index();
  }
}

TEST_P(Optimizers, TheCallersScaleDecayAndCopiesAreHeeded) {
  for (const ElementType type : float_types()) {
    if (type != f16 && type != bf16) continue;
    const Tensor scale = vector_of({4});
    const std::vector<LearnedTensor> tensors{
        {"", vector_of({8, 16, 0}), vector_of({12, 0, 0}), vector_of({0, 0, 9}, type), 0.5},
        {"", vector_of({8}), vector_of({16})}};
    Optimizer optimizer(tensors, {.rule = SgdRule{}, .loss_scale = scale});
    EXPECT_EQ(number_in(optimizer.step(0.5).norm), 5);
    EXPECT_EQ(tensors[0].weight.read<double>(), (std::vector{4.5, 12.0, 0.0}));
    EXPECT_EQ(tensors[0].copy.read<double>(), (std::vector{4.5, 12.0, 0.0}));
    EXPECT_EQ(number_in(tensors[1].weight), 6);
    EXPECT_EQ(number_in(tensors[1].gradient), 16);
    scale.write(std::vector{2.0});
    EXPECT_EQ(number_in(optimizer.step(0.5).norm), 10);
  }
}

TEST_P(Optimizers, AWeightWithVeryLongRowsLiesInPieces) {
  if (GetParam().label != "webgpu_portable") GTEST_SKIP() << "only there does it lie in pieces";
  const Shape shape{3, 11'200'001};
  std::vector<float> values(shape[0] * shape[1]);
  values.front() = 3;
  values.back() = 4;
  const Tensor weight = Tensor::zeros(device(), f32, shape);
  Optimizer optimizer({{"w", weight, Tensor::from(device(), f32, shape, values)}}, {SgdRule{.momentum = 0.5}});
  EXPECT_EQ(number_in(optimizer.step(2).norm), 5);
  EXPECT_EQ(optimizer.state().at("sgd.m.w").shape(), shape);
  EXPECT_TRUE(optimizer.state().at("sgd.m.w").read<float>() == values);
  for (float& value : values) value *= -2;
  EXPECT_TRUE(weight.read<float>() == values);
}

/// The example of docs/library.md.
TEST_P(Optimizers, TheManualsExampleFindsTheMinimum) {
  const Tensor weight = Tensor::from(device(), ElementType::f32, {2}, std::vector{0.0F, 0.0F});
  const Tensor gradient = Tensor::zeros(device(), ElementType::f32, {2});
  Optimizer optimizer({{.name = "w", .weight = weight, .gradient = gradient}},
                      {.rule = AdamWRule{}, .max_norm = 1, .loss_scale = LossScaling{}});

  for (int step = 0; step < 200; ++step) {
    const std::vector<float> w = weight.read<float>();
    const float scale = optimizer.loss_scale().read<float>()[0];
    gradient.write(std::vector{scale * (w[0] - 3), scale * (w[1] + 1)});
    optimizer.step(0.1);
  }
  EXPECT_LE(relative_error(weight.read<double>(), std::vector{3.0, -1.0}), 1e-3);

  std::vector<std::string> names;
  for (const auto& [name, tensor] : optimizer.state()) names.push_back(name);
  EXPECT_EQ(names, (std::vector<std::string>{"adamw.count", "adamw.m.w", "adamw.v.w", "loss_scale",
                                             "steps_without_overflow"}));
}

TEST_P(Optimizers, AGradientFromTheDeviceIsCopiedIn) {
  const Tensor weight = Tensor::zeros(device(), ElementType::f32, {3});
  const Tensor gradient = Tensor::zeros(device(), ElementType::f32, {3});
  Optimizer optimizer({{.weight = weight, .gradient = gradient}}, {.rule = SgdRule{}});
  for (const float step : {1.0F, 10.0F}) {
    gradient.copy_from(Tensor::from(device(), ElementType::f32, {3}, std::vector{step, 2 * step, -step}));
    optimizer.step(1);
  }
  EXPECT_EQ(weight.read<float>(), (std::vector{-11.0F, -22.0F, 11.0F}));
  EXPECT_THROW(gradient.copy_from(Tensor::zeros(device(), ElementType::f32, {4})), InputError);

  const Optimizer taken = std::move(optimizer);
  EXPECT_THROW(optimizer.step(1), InputError);  // NOLINT(*-use-after-move, *.Move)
}

WHELP_RUN_ON_EVERY_DEVICE(Optimizers);

TEST(Optimizer, BadArgumentsAreRefused) {
  const DeviceHandle device({.device = "reference"});
  const auto zeros = [&](ElementType type = f32, int64_t size = 3) { return Tensor::zeros(device, type, {size}); };
  const auto making = [](const std::vector<LearnedTensor>& tensors, const OptimizerOptions& options = {}) {
    return [=] { return Optimizer(tensors, options); };
  };
  const LearnedTensor good{"w", zeros(), zeros()};
  EXPECT_TRUE(refuses(making({}), {"at least one"}));
  EXPECT_TRUE(refuses(making({{"w", zeros(f32, 0), zeros(f32, 0)}}), {"at least one"}));
  EXPECT_TRUE(refuses(making({good, {"w", zeros(), zeros()}}), {"two tensors", "'w'"}));
  EXPECT_TRUE(refuses(making({good, {"tied", good.weight, zeros()}}), {"weight of 'w'", "weight of 'tied'", "same"}));
  EXPECT_TRUE(refuses(making({{"w", zeros(f16), zeros()}}), {"weight of 'w'", "f16[3]"}));
  EXPECT_TRUE(refuses(making({{"", zeros()}}), {"gradient of '0'", "empty handle"}));
  EXPECT_TRUE(refuses(making({{"w", zeros(), zeros(f32, 4)}}), {"gradient of 'w'", "f32[4]", "f32[3]"}));
  EXPECT_TRUE(refuses(making({{"w", zeros(), zeros(), zeros()}}), {"copy of 'w'", "f16 or bf16"}));
  EXPECT_TRUE(
      refuses(making({{"a", zeros(), zeros(), zeros(f16)}, {"b", zeros(), zeros(), zeros(bf16)}}), {"'a' and 'b'"}));
  EXPECT_TRUE(refuses(making({{"w", zeros(), zeros(), {}, -1}}), {"weight_decay of 'w'"}));
  EXPECT_TRUE(refuses(making({{"w", zeros(), zeros(), {}, 0, HiddenMatrix::inputs_by_outputs}}, {MuonRule{}}),
                      {"'w'", "hidden matrix"}));
  EXPECT_TRUE(refuses(making({good}, {SgdRule{.nesterov = true}}), {"nesterov"}));
  EXPECT_TRUE(refuses(making({good}, {.max_norm = -1}), {"max_norm"}));
  EXPECT_TRUE(refuses(making({good}, {.loss_scale = LossScaling{0}}), {"initial_scale"}));
  EXPECT_TRUE(refuses(making({good}, {.loss_scale = LossScaling{.backoff = 2}}), {"backoff"}));
  EXPECT_TRUE(refuses(making({good}, {.loss_scale = zeros()}), {"loss_scale", "f32[3]"}));
  for (const double rate : {-1.0, std::nan(""), 1e39})
    EXPECT_TRUE(refuses([&] { Optimizer({good}).step(rate); }, {"rate"}));
}

}  // namespace
}  // namespace whelp::testing
