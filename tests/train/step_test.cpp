#include "train/step/step.h"

#include <algorithm>

#include "support/on_every_target.h"
#include "train/trainee.h"

namespace whelp::testing {
namespace {

constexpr Gpt2Config kModel{.vocabulary = 37, .context = 64, .layers = 3, .heads = 2, .width = 32, .dropout = 0.2F};

/// Rows of unequal length: the later ones have more ignored targets.
Batch ragged_batch(int64_t sequences, uint64_t seed) {
  Random random(seed);
  Batch batch = Batch::blank(sequences, kModel.context);
  for (int64_t i = 0; i < std::ssize(batch.tokens); ++i) {
    batch.tokens[i] = static_cast<int32_t>(random.below(kModel.vocabulary));
    if (batch.positions[i] < kModel.context - 11 * (i / kModel.context)) batch.targets[i] = (batch.tokens[i] + 1) % 37;
  }
  return batch;
}

StepConfig cut(int64_t sequences, int64_t micro_batches, DType precision = DType::f32) {
  return {.micro_batch = {sequences, kModel.context, precision}, .micro_batches = micro_batches};
}

class Step : public OnEveryTarget {};

TEST_P(Step, FollowsTheReferenceWithDropout) {
  const auto reference = open_device("reference");
  Trainee expected(*reference, cut(3, 1), kModel);
  Trainee actual(device(), cut(3, 1), kModel);
  for (int step = 0; step < 3; ++step) {
    const StepFigures wanted = expected.step(ragged_batch(3, step));
    const StepFigures figures = actual.step(ragged_batch(3, step));
    EXPECT_NEAR(figures.loss, wanted.loss, 1e-5 * wanted.loss);
    EXPECT_NEAR(figures.gradient_norm, wanted.gradient_norm, 1e-4 * wanted.gradient_norm);
    EXPECT_LE(relative_error(actual.all(Role::gradient), expected.all(Role::gradient)), 1e-4);
  }
  EXPECT_LE(relative_error(actual.all(Role::weight), expected.all(Role::weight)), 1e-4);
}

TEST_P(Step, Bf16StaysNearF32) {
  if (std::ranges::count(device().info().precisions, DType::bf16) == 0) GTEST_SKIP() << "this device has no bf16";
  Gpt2Config sizes = kModel;
  sizes.dropout = 0;
  Trainee exact(device(), cut(3, 1), sizes);
  Trainee rounded(device(), cut(3, 1, DType::bf16), sizes);
  EXPECT_NEAR(rounded.step(ragged_batch(3, 0)).loss, exact.step(ragged_batch(3, 0)).loss, 5e-3);
  EXPECT_LE(relative_error(rounded.all(Role::gradient), exact.all(Role::gradient)), 3e-2);
}

TEST_P(Step, HowABatchIsCutChangesOnlyRounding) {
  Trainee whole(device(), cut(5, 1), kModel);
  const double loss = whole.step(ragged_batch(5, 0)).loss;
  for (const auto& [sequences, micro_batches] : {std::pair{1, 5}, {2, 3}}) {
    Trainee parts(device(), cut(sequences, micro_batches), kModel);
    EXPECT_NEAR(parts.step(ragged_batch(5, 0)).loss, loss, 1e-5);
    EXPECT_LE(relative_error(parts.all(Role::gradient), whole.all(Role::gradient)), 1e-5);
    EXPECT_LE(relative_error(parts.all(Role::weight), whole.all(Role::weight)), 1e-4);
  }
}

TEST_P(Step, RecomputationSavesMemoryAndKeepsEveryBit) {
  for (const DType precision : device().info().precisions) {
    // Only there does a vendor's attention add in the order of its threads.
    if (precision != DType::f32 && GetParam().label == "cuda") continue;
    StepConfig config = cut(4, 2, precision);
    Trainee keeping(device(), config, kModel);
    config.checkpointing = {GradientCheckpointing::kAllBlocks};
    Trainee recomputing(device(), config, kModel);
    for (int step = 0; step < 2; ++step) {
      EXPECT_EQ(recomputing.step(ragged_batch(5, step)).loss, keeping.step(ragged_batch(5, step)).loss);
    }
    EXPECT_EQ(recomputing.all(Role::weight), keeping.all(Role::weight));
    EXPECT_LT(recomputing.need().working_bytes, keeping.need().working_bytes);
  }
}

TEST_P(Step, LearnsInEveryPrecisionAndLeavesPaddingZero) {
  for (const DType precision : device().info().precisions) {
    Trainee trainee(device(), cut(4, 1, precision), kModel);
    const double first = trainee.step(ragged_batch(4, 0)).loss;
    double last = first;
    for (int step = 1; step < 40; ++step) last = trainee.step(ragged_batch(4, step)).loss;
    EXPECT_NEAR(first, std::log(kModel.vocabulary), 0.2);
    EXPECT_LT(last, first / 2);

    const auto table = trainee.runtime().read({Role::weight, "transformer.wte.weight"}, {48, kModel.width}).values();
    const auto padding = std::span(table).subspan(kModel.vocabulary * kModel.width);
    EXPECT_EQ(std::ranges::count(padding, 0), std::ssize(padding));
  }
}

TEST_P(Step, AStepThatIsNotFiniteChangesNothing) {
  Trainee trainee(device(), cut(2, 1), kModel);
  EXPECT_FALSE(trainee.step(ragged_batch(2, 0)).skipped);
  trainee.runtime().write({Role::weight, "transformer.h.1.mlp.c_fc.bias"},
                          HostTensor::from({DType::f32, {1}}, std::vector<double>{INFINITY}));
  const auto weights = trainee.all(Role::weight);
  const auto state = trainee.all(Role::optimizer_state);
  EXPECT_TRUE(trainee.step(ragged_batch(2, 1)).skipped);
  EXPECT_EQ(trainee.all(Role::weight), weights);
  EXPECT_EQ(trainee.all(Role::optimizer_state), state);
}

TEST_P(Step, NeedsTheMemoryThatWasPlanned) {
  Trainee trainee(device(), cut(2, 3), kModel);
  trainee.step(ragged_batch(5, 0));
  EXPECT_LE(trainee.runtime().allocated_bytes(), trainee.need().total_bytes());
  EXPECT_GT(trainee.runtime().allocated_bytes(), trainee.need().total_bytes() - 4 * kTensorAlignment);
}

WHELP_RUN_ON_EVERY_TARGET(Step);

}  // namespace
}  // namespace whelp::testing
