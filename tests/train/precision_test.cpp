#include <algorithm>

#include "support/bad_input.h"
#include "support/on_every_target.h"
#include "train/trainee.h"

namespace whelp::testing {
namespace {

constexpr Gpt2Config kModel{.vocabulary = 37, .context = 20, .layers = 2, .heads = 2, .width = 32};
constexpr int64_t kSequences = 3;

/// Each token is followed by the next in the vocabulary.
Batch counting_batch(uint64_t seed) {
  Random random(seed);
  Batch batch = Batch::blank(kSequences, kModel.context);
  for (size_t i = 0; i < batch.tokens.size(); ++i) {
    batch.tokens[i] = static_cast<int32_t>(random.below(kModel.vocabulary));
    batch.targets[i] = static_cast<int32_t>((batch.tokens[i] + 1) % kModel.vocabulary);
  }
  return batch;
}

StepConfig config_in(Precision precision) {
  return {.micro_batch = {kSequences, kModel.context, precision.dtype}, .fp8 = precision.fp8};
}

class F16Step : public OnEveryTarget {
 protected:
  void SetUp() override {
    OnEveryTarget::SetUp();
    if (!IsSkipped() && std::ranges::count(device().info().precisions, DType::f16) == 0)
      GTEST_SKIP() << "it has no f16";
  }
};

TEST_P(F16Step, StaysNearF32) {
  Trainee exact(device(), config_in({DType::f32}), kModel);
  StepConfig config = config_in({DType::f16});
  config.settings.loss_scale = 1024;
  Trainee rounded(device(), config, kModel);
  const StepFigures wanted = exact.step(counting_batch(0));
  const StepFigures figures = rounded.step(counting_batch(0));
  EXPECT_NEAR(figures.loss, wanted.loss, 1e-3);
  EXPECT_NEAR(figures.gradient_norm, wanted.gradient_norm, 4e-3 * wanted.gradient_norm);
  EXPECT_EQ(figures.loss_scale, 1024);

  std::vector<double> unscaled = rounded.all(Role::gradient);
  for (double& gradient : unscaled) gradient /= 1024;
  EXPECT_LE(relative_error(unscaled, exact.all(Role::gradient)), 4e-3);
}

TEST_P(F16Step, AnOverflowChangesOnlyTheScale) {
  for (const UpdateRule& rule :
       std::vector<UpdateRule>{AdamWRule{}, SgdRule{0.9}, AdagradRule{}, LambRule{}, MuonRule{}}) {
    StepConfig config = config_in({DType::f16});
    config.rule = rule;
    config.settings = {.loss_scale = 64, .loss_scale_interval = 3};
    Trainee trainee(device(), config, kModel);
    const auto set_scale = [&](double scale) {
      trainee.runtime().write({Role::scaling, "loss_scale"}, HostTensor::from({DType::f32, {1}}, {&scale, 1}));
    };
    const auto everything = [&] {
      return std::tuple{trainee.all(Role::weight), trainee.all(Role::working_copy), trainee.all(Role::optimizer_state)};
    };
    for (int step = 0; step < 2; ++step) EXPECT_FALSE(trainee.step(counting_batch(step)).skipped);

    set_scale(0x1p24);
    const auto before = everything();
    for (const float scale : {0x1p24F, 0x1p23F}) {
      const StepFigures figures = trainee.step(counting_batch(2));
      EXPECT_TRUE(figures.skipped && std::isfinite(figures.loss));
      EXPECT_EQ(figures.loss_scale, scale);
      EXPECT_EQ(everything(), before);
    }

    // The overflow began the interval anew.
    set_scale(64);
    for (const float scale : {64.F, 64.F, 64.F, 128.F}) {
      const StepFigures figures = trainee.step(counting_batch(3));
      EXPECT_FALSE(figures.skipped);
      EXPECT_EQ(figures.loss_scale, scale);
    }
    EXPECT_NE(everything(), before);
  }
}

WHELP_RUN_ON_EVERY_TARGET(F16Step);

/// On `reference`, and on CUDA where it has fp8.
class Fp8Step : public ::testing::TestWithParam<Target> {
 protected:
  static constexpr Precision kFp8{DType::bf16, true};

  void SetUp() override {
    device_ = GetParam().open();
    if (!device_ || !device_->info().has_fp8) GTEST_SKIP() << "this machine has no such device with fp8";
  }
  Device& device() { return *device_; }

 private:
  std::unique_ptr<Device> device_;
};

TEST_P(Fp8Step, TheFirstStepAlreadyHasItsScales) {
  Trainee exact(device(), config_in({DType::f32}), kModel);
  Trainee rounded(device(), config_in(kFp8), kModel);
  EXPECT_NEAR(rounded.step(counting_batch(0)).loss, exact.step(counting_batch(0)).loss, 5e-3);
  for (const auto& [name, tensor] : exact.runtime().variables()) {
    if (name.role != Role::gradient || tensor.shape.size() < 2) continue;
    const double error = relative_error(rounded.runtime().read(name, tensor.shape).values(),
                                        exact.runtime().read(name, tensor.shape).values());
    // A cast to e5m2 costs about 5%, and up to four of them lie on a gradient's way.
    EXPECT_LE(error, 0.15) << name.name;
    EXPECT_TRUE(error > 0.02 || name.name.find(".h.") == std::string::npos) << name.name << " was not in fp8";
  }
}

TEST_P(Fp8Step, AScaleFitsTheLargestPeakOfSixteenSteps) {
  Trainee trainee(device(), config_in(kFp8), kModel);
  const VariableName name{Role::scaling, "fp8.weight.transformer.h.0.mlp.c_fc.weight"};
  const auto scaling = [&] { return trainee.runtime().read(name, {18}).as<op::Fp8Scaling>()[0]; };
  trainee.step(counting_batch(0));
  trainee.runtime().write(name, HostTensor::from({DType::f32, {2}}, std::vector<double>{scaling().scale, 449}));
  for (int step = 0; step < 16; ++step) {
    trainee.step(counting_batch(step));
    EXPECT_EQ(scaling().scale, 2);
  }
  trainee.step(counting_batch(0));
  const float largest = std::ranges::max(scaling().history);
  EXPECT_TRUE(largest < 1 && largest <= 448 * scaling().scale && largest > 224 * scaling().scale);
}

TEST_P(Fp8Step, LearnsAndKeepsEveryBitUnderRecomputation) {
  StepConfig config = config_in(kFp8);
  config.micro_batch.sequences = 2;
  config.micro_batches = 2;
  Trainee keeping(device(), config, kModel);
  config.checkpointing = {GradientCheckpointing::kAllBlocks};
  Trainee recomputing(device(), config, kModel);
  double loss = 0;
  for (int step = 0; step < 40; ++step) {
    loss = keeping.step(counting_batch(step)).loss;
    EXPECT_EQ(recomputing.step(counting_batch(step)).loss, loss);
  }
  EXPECT_LT(loss, std::log(kModel.vocabulary) / 2);
  EXPECT_EQ(recomputing.all(Role::scaling), keeping.all(Role::scaling));
}

TEST_P(Fp8Step, RefusesMatricesThatTheHardwareCannotTake) {
  Gpt2Config sizes = kModel;
  sizes.width = 24;
  EXPECT_TRUE(refuses([&] { Trainee(device(), config_in(kFp8), sizes); }, {"multiples of 16", "c_attn"}));
}

INSTANTIATE_TEST_SUITE_P(On, Fp8Step, ::testing::Values(Target{"reference", "reference"}, Target{"cuda", "cuda"}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace whelp::testing
