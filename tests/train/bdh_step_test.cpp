#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/on_every_target.h"
#include "train/trainee.h"

namespace whelp::testing {
namespace {

constexpr int64_t kContext = 24;
constexpr BdhConfig kFloat{.vocabulary = 37, .context = kContext, .layers = 2, .heads = 3, .width = 16, .neurons = 40};

BdhConfig with(const Quantization& quantization, float dropout = 0) {
  BdhConfig model = kFloat;
  model.dropout = dropout;
  model.encoder = model.encoder_v = model.decoder = quantization;
  if (quantization.inputs.positive_only) model.encoder.inputs = model.encoder_v.inputs = {};
  return model;
}

/// Each token is followed by the next in the vocabulary.
Batch counting_batch(int64_t sequences, uint64_t seed, int64_t context = kContext) {
  Random random(seed);
  Batch batch = Batch::blank(sequences, context);
  for (size_t i = 0; i < batch.tokens.size(); ++i) {
    batch.tokens[i] = static_cast<int32_t>(random.below(kFloat.vocabulary));
    batch.targets[i] = static_cast<int32_t>((batch.tokens[i] + 1) % kFloat.vocabulary);
  }
  return batch;
}

StepConfig whole(int64_t sequences, DType precision = DType::f32) {
  return {.micro_batch = {sequences, kContext, precision}};
}

StepConfig in_chunks(StepConfig config, int64_t chunks, StateForm state = StateForm::f32) {
  config.chunks = chunks;
  config.micro_batch.length = kContext / chunks;
  config.micro_batch.state = state;
  return config;
}

std::vector<double> shares(const StepFigures& figures) {
  std::vector<double> means;
  means.reserve(figures.measures.size());
  for (const Measure& measure : figures.measures) means.push_back(measure.mean);
  return means;
}

std::vector<double> values(Trainee& trainee, Role role, const std::string& name) {
  const VariableName variable{role, name};
  return trainee.runtime().read(variable, trainee.runtime().variables().at(variable).shape).values();
}

/// On the tuned back ends.
class BdhAgainstReference : public OnEveryTarget {
 protected:
  void expect_alike(const StepConfig& config, const BdhConfig& model, double loss_error, double gradient_error) {
    const auto reference = open_device("reference");
    Trainee expected(*reference, config, model);
    Trainee actual(device(), config, model);
    for (int step = 0; step < 2; ++step) {
      const StepFigures wanted = expected.step(counting_batch(3, step));
      const StepFigures figures = actual.step(counting_batch(3, step));
      EXPECT_NEAR(figures.loss, wanted.loss, loss_error * wanted.loss);
      EXPECT_LE(relative_error(actual.all(Role::gradient), expected.all(Role::gradient)), gradient_error);
      EXPECT_LE(relative_error(shares(figures), shares(wanted)), 1e-2);
      // A weight that differs in its last bit can have another code.
      if (model.decoder.weights != WeightFormat::floats) break;
    }
  }
};

TEST_P(BdhAgainstReference, InFloatsWholeAndInChunks) {
  expect_alike(whole(3), with({}, 0.2F), 1e-5, 1e-4);
  expect_alike(in_chunks(whole(3), 3), with({}, 0.2F), 1e-5, 1e-4);
}

TEST_P(BdhAgainstReference, InEachLowBitFormat) {
  using enum WeightFormat;
  for (const Quantization& format : {Quantization{int8, {255, true}}, {ternary}, {binary, {7}, true}}) {
    SCOPED_TRACE(static_cast<int>(format.weights));
    expect_alike(whole(3), with(format, 0.2F), 1e-3, 5e-2);
  }
  expect_alike(in_chunks(whole(3), 3, StateForm::int8), with({ternary}), 1e-3, 5e-2);
}

WHELP_RUN_ON_EVERY_TARGET(BdhAgainstReference);

/// On those, and on `reference`.
class BdhStep : public OnEveryTarget {
 protected:
  void expect_learning(const StepConfig& config, const BdhConfig& model) {
    Trainee trainee(device(), config, model);
    const double first = trainee.step(counting_batch(3, 0)).loss;
    double last = first;
    for (int step = 1; step < 20; ++step) last = trainee.step(counting_batch(3, step)).loss;
    EXPECT_NEAR(first, std::log(kFloat.vocabulary), 0.1);
    EXPECT_LT(last, first - 0.3);
  }
};

TEST_P(BdhStep, LearnsInEveryPrecision) {
  for (const DType precision : device().info().precisions) {
    SCOPED_TRACE(fmt::to_string(precision));
    expect_learning(whole(3, precision), kFloat);
    expect_learning(in_chunks(whole(3, precision), 2, StateForm::int8), with({WeightFormat::ternary}));
  }
}

TEST_P(BdhStep, LearnsWithMuon) {
  StepConfig config = whole(3);
  config.rule = MuonRule{};
  expect_learning(config, kFloat);
}

TEST_P(BdhStep, RecomputationSavesMemoryAndKeepsEveryBit) {
  const DType fastest = device().info().precisions.front();
  for (auto [config, model] : {std::pair{whole(3), with({}, 0.2F)},
                               {whole(3, fastest), with({WeightFormat::ternary}, 0.2F)},
                               {in_chunks(whole(3), 2), with({}, 0.2F)},
                               {in_chunks(whole(3, fastest), 2, StateForm::int8), with({WeightFormat::ternary})}}) {
    model.layers = 3;
    Trainee keeping(device(), config, model);
    config.checkpointing = {GradientCheckpointing::kAllBlocks};
    Trainee recomputing(device(), config, model);
    for (int step = 0; step < 2; ++step) {
      EXPECT_EQ(recomputing.step(counting_batch(3, step)).loss, keeping.step(counting_batch(3, step)).loss);
    }
    EXPECT_TRUE(recomputing.all(Role::weight) == keeping.all(Role::weight));
    EXPECT_LT(recomputing.need().working_bytes, keeping.need().working_bytes);
  }
}

TEST_P(BdhStep, ChunksGiveTheLossOfTheWholeContext) {
  Trainee at_once(device(), whole(3), kFloat);
  const StepFigures wanted = at_once.step(counting_batch(3, 0));
  for (const auto& [state, error] : {std::pair{StateForm::f32, 1e-5}, {StateForm::int8, 1e-3}}) {
    Trainee chunked(device(), in_chunks(whole(3), 3, state), kFloat);
    const StepFigures figures = chunked.step(counting_batch(3, 0));
    EXPECT_NEAR(figures.loss, wanted.loss, error);
    EXPECT_LE(relative_error(shares(figures), shares(wanted)), 1e-2);
    // The head's gradient does not go through the state, but follows every activation.
    EXPECT_LE(relative_error(values(chunked, Role::gradient, "lm_head"), values(at_once, Role::gradient, "lm_head")),
              20 * error);
  }
}

TEST_P(BdhStep, TheStateDoesNotOutliveAStep) {
  Trainee fresh(device(), in_chunks(whole(3), 3), kFloat);
  Trainee used(device(), in_chunks(whole(3), 3), kFloat);
  for (const auto& [name, tensor] : used.runtime().variables()) {
    if (name.role != Role::cache) continue;
    const TensorType type{DType::f32, tensor.shape};
    used.runtime().write(name, HostTensor::from(type, std::vector<double>(type.elements(), INFINITY)));
  }
  EXPECT_EQ(used.step(counting_batch(3, 0)).loss, fresh.step(counting_batch(3, 0)).loss);
  EXPECT_TRUE(used.all(Role::weight) == fresh.all(Role::weight));
}

TEST_P(BdhStep, HowSequencesAreSharedOutChangesOnlyRounding) {
  Trainee together(device(), in_chunks(whole(3), 3), with({}, 0.2F));
  StepConfig config = in_chunks(whole(2), 3);
  config.micro_batches = 2;
  Trainee apart(device(), config, with({}, 0.2F));
  const StepFigures wanted = together.step(counting_batch(3, 0));
  const StepFigures figures = apart.step(counting_batch(3, 0));
  EXPECT_NEAR(figures.loss, wanted.loss, 1e-5);
  EXPECT_LE(relative_error(apart.all(Role::gradient), together.all(Role::gradient)), 1e-4);
  EXPECT_LE(relative_error(shares(figures), shares(wanted)), 2e-4);
}

WHELP_RUN_ON_EVERY_TARGET(BdhStep);
INSTANTIATE_TEST_SUITE_P(OnThe, BdhStep, ::testing::Values(Target{"reference", "reference"}),
                         ::testing::PrintToStringParamName());

TEST(CarriedState, NeedsNoMoreMemoryForALongerContext) {
  const auto device = open_device("reference");
  const auto bytes = [&](int64_t chunks) {
    StepConfig config = in_chunks(whole(1), 2);
    config.chunks = chunks;
    BdhConfig model = kFloat;
    model.context = config.context();
    Trainee trainee(*device, config, model);
    trainee.step(counting_batch(1, 0, model.context));
    return trainee.runtime().allocated_bytes();
  };
  EXPECT_EQ(bytes(2), bytes(20));
}

TEST(CarriedState, GivesEachChunkItsOwnMasks) {
  const auto device = open_device("reference");
  // Both chunks are the same document, and one of them is scored.
  const auto loss_of = [&](int64_t scored, float dropout) {
    Batch batch = counting_batch(2, 0, kContext / 2);
    for (auto* ids : {&batch.tokens, &batch.targets})
      std::copy_n(ids->begin(), batch.length, ids->begin() + batch.length);
    std::fill_n(batch.targets.begin() + (1 - scored) * batch.length, batch.length, kIgnored);
    batch.length = kContext;
    return Trainee(*device, in_chunks(whole(1), 2), with({}, dropout)).step(batch).loss;
  };
  EXPECT_EQ(loss_of(0, 0), loss_of(1, 0));
  EXPECT_NE(loss_of(0, 0.5F), loss_of(1, 0.5F));
}

TEST(CarriedState, StopsTheGradient) {
  const auto device = open_device("reference");
  Batch batch = Batch::blank(1, kContext);
  for (int32_t i = kContext / 2; i < kContext; ++i) batch.tokens[i] = batch.targets[i] = i;
  const auto reaches_token_0 = [&](const StepConfig& config) {
    Trainee trainee(*device, config, kFloat);
    trainee.step(batch);
    return values(trainee, Role::gradient, "embed.weight")[0] != 0;
  };
  EXPECT_TRUE(reaches_token_0(whole(1)));
  EXPECT_FALSE(reaches_token_0(in_chunks(whole(1), 2)));
}

TEST(FiringShare, CountsTheScoredTokensNeuronsWhoseInputIsAboveZero) {
  const auto device = open_device("reference");
  BdhConfig model = kFloat;
  model.layers = 11;
  Trainee trainee(*device, whole(2), model);
  constexpr int64_t kScored = kContext + 3;
  Batch batch = counting_batch(2, 0);
  std::fill(batch.targets.begin() + kScored, batch.targets.end(), kIgnored);
  const std::vector<double> table = values(trainee, Role::weight, "embed.weight");
  const std::vector<double> encoder = values(trainee, Role::weight, "encoder");
  int64_t fired = 0;
  for (const int32_t token : std::span(batch.tokens).first(kScored)) {
    const auto x = std::span(table).subspan(token * model.width, model.width);
    const double mean = std::reduce(x.begin(), x.end()) / static_cast<double>(model.width);
    for (auto row = encoder.begin(); row != encoder.end(); row += model.width) {
      const double dot = std::inner_product(x.begin(), x.end(), row, 0.0);
      fired += static_cast<int>(dot > mean * std::reduce(row, row + model.width));
    }
  }
  const StepFigures figures = trainee.step(batch);
  ASSERT_EQ(figures.measures.size(), 11);
  EXPECT_EQ(figures.measures[2].name, "fired/2");
  EXPECT_NEAR(figures.measures[0].mean, static_cast<double>(fired) / (kScored * 3 * 40), 1e-6);
}

/// x xᵀ y, for two matrices of the model's width.
std::vector<double> gram_times(std::span<const double> x, std::span<const double> y) {
  const size_t width = kFloat.width;
  std::vector<double> result(x.size());
  for (size_t row = 0; row < x.size(); row += width) {
    for (size_t other = 0; other < x.size(); other += width) {
      const double dot = std::inner_product(&x[row], &x[row] + width, &x[other], 0.0);
      for (size_t column = 0; column < width; ++column) result[row + column] += dot * y[other + column];
    }
  }
  return result;
}

TEST(BdhMuon, OrthogonalizesEachHeadByItself) {
  const auto device = open_device("reference");
  StepConfig config = whole(3);
  config.rule = MuonRule{.iterations = 1};
  config.settings.weight_decay = 0;
  Trainee trainee(*device, config, kFloat);
  const std::vector<double> before = values(trainee, Role::weight, "encoder_v");
  trainee.step(counting_batch(3, 0));
  const std::vector<double> after = values(trainee, Role::weight, "encoder_v");
  std::vector<double> gradient = values(trainee, Role::gradient, "encoder_v");

  const int64_t size = kFloat.neurons * kFloat.width;
  const double rate = 3e-3 * std::sqrt(40.0 / 16);
  for (int64_t first = 0; first < kFloat.heads * size; first += size) {
    const std::span x = std::span(gradient).subspan(first, size);
    const double norm = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
    for (double& element : x) element /= norm;
    const std::vector<double> cubic = gram_times(x, x);
    const std::vector<double> quintic = gram_times(x, cubic);
    std::vector<double> moved;
    std::vector<double> wanted;
    for (int64_t i = 0; i < size; ++i) {
      moved.push_back(before[first + i] - after[first + i]);
      wanted.push_back(rate * (3.4445 * x[i] - 4.775 * cubic[i] + 2.0315 * quintic[i]));
    }
    EXPECT_LE(relative_error(moved, wanted), 1e-4);
  }
}

}  // namespace
}  // namespace whelp::testing
