#include <fmt/format.h>

#include <algorithm>

#include "infer/decoding_graph.h"
#include "models/lora.h"
#include "support/forwarding_device.h"
#include "support/models.h"
#include "support/on_every_target.h"
#include "train/tuning.h"

namespace whelp::testing {
namespace {

constexpr int64_t kVocabulary = 37;
constexpr int64_t kContext = 72;
constexpr int64_t kSequences = 2;

using Model = std::shared_ptr<const Architecture>;
using enum LlamaConfig::Family;

LlamaConfig small(LlamaConfig::Family family, int key_heads, bool tied) {
  return {.family = family,
          .vocabulary = kVocabulary,
          .context = kContext,
          .layers = 2,
          .heads = 4,
          .key_heads = key_heads,
          .head_size = 16,
          .width = 32,
          .hidden = 48,
          .tied = tied};
}

Model with_lora(const Model& base, int64_t rank) {
  return std::make_shared<Architecture>(base->with_lora({.rank = rank, .scale = 0.5F}));
}

std::map<std::string, Model> adapted_models() {
  const Gpt2Config gpt2{.vocabulary = kVocabulary, .context = kContext, .layers = 2, .heads = 2, .width = 32};
  return {{"LoRA on Qwen3", with_lora(std::make_shared<Llama>(small(qwen3, 2, true)), 4)},
          {"LoRA on GPT-2", with_lora(std::make_shared<Gpt2>(gpt2), 1)}};
}

std::map<std::string, Model> all_models() {
  LlamaConfig biased = small(llama, 4, false);
  biased.attention_bias = biased.mlp_bias = true;
  biased.rope_scaling = Llama3Scaling{.original_context = 32};
  std::map<std::string, Model> models = adapted_models();
  models["Llama with biases"] = std::make_shared<Llama>(biased);
  models["Qwen2"] = std::make_shared<Llama>(small(qwen2, 1, true));
  models["Qwen3"] = std::make_shared<Llama>(small(qwen3, 2, false));
  return models;
}

/// If the shape is packed, a document starts every `document` tokens, and with each sequence.
Batch random_batch(const PassShape& shape, uint64_t seed, int32_t document = 35) {
  Random random(seed);
  Batch batch = Batch::blank(shape.sequences, shape.length);
  for (size_t i = 0; i < batch.tokens.size(); ++i) {
    batch.tokens[i] = static_cast<int32_t>(random.below(kVocabulary));
    batch.targets[i] = static_cast<int32_t>(random.below(kVocabulary));
    if (shape.packed) batch.positions[i] %= document;
  }
  return batch;
}

StepConfig config_in(DType precision, bool packed) {
  return {.micro_batch = {kSequences, kContext, precision, packed}, .settings = {.loss_scale = 1024}};
}

void expect_steps_like(Device& oracle, Device& device, const Architecture& model, const StepConfig& config) {
  Tuning expected(oracle, model, config);
  Tuning actual(device, model, config);
  for (int step = 0; step < 3; ++step) {
    const Batch batch = random_batch(config.micro_batch, step);
    const StepFigures wanted = expected.step(batch);
    EXPECT_NEAR(actual.step(batch).loss, wanted.loss, 1e-5 * wanted.loss) << step;
    EXPECT_LE(relative_error(actual.all(Role::gradient), expected.all(Role::gradient)), 1e-4) << step;
  }
  EXPECT_LE(relative_error(actual.all(Role::weight), expected.all(Role::weight)), 1e-4);
}

/// The oracle computes in f32.
void expect_a_rounded_step_like(Device& oracle, Device& device, const Architecture& model, StepConfig config) {
  // f16 has three more bits than bf16.
  const double tolerance = config.micro_batch.precision == DType::f16 ? 4e-3 : 3e-2;
  const Batch batch = random_batch(config.micro_batch, 0);
  Tuning actual(device, model, config);
  const StepFigures figures = actual.step(batch);
  config.micro_batch.precision = DType::f32;
  Tuning expected(oracle, model, config);
  EXPECT_NEAR(figures.loss, expected.step(batch).loss, tolerance / 4);
  std::vector<double> gradients = actual.all(Role::gradient);
  for (double& gradient : gradients) gradient /= std::max(figures.loss_scale, 1.0F);
  EXPECT_LE(relative_error(gradients, expected.all(Role::gradient)), tolerance);
}

class LlamaStep : public OnEveryTarget {};

TEST_P(LlamaStep, FollowsTheReference) {
  const auto reference = open_device("reference");
  for (const auto& [name, model] : all_models()) {
    for (const bool packed : {false, true}) {
      SCOPED_TRACE(name + (packed ? ", packed" : ""));
      expect_steps_like(*reference, device(), *model, config_in(DType::f32, packed));
    }
  }
}

TEST_P(LlamaStep, EachHeadOfAGroupHasItsOwnDropoutMask) {
  LlamaConfig sizes = small(llama, 2, true);
  sizes.attention_dropout = 0.3F;
  expect_steps_like(*open_device("reference"), device(), Llama(sizes), config_in(DType::f32, true));
}

TEST_P(LlamaStep, SixteenBitsStayNearTheReference) {
  const auto reference = open_device("reference");
  for (const DType precision : device().info().precisions) {
    if (precision == DType::f32) continue;
    for (const auto& [name, model] : all_models()) {
      SCOPED_TRACE(fmt::format("{} in {}", name, precision));
      expect_a_rounded_step_like(*reference, device(), *model, config_in(precision, true));
      // A GPU in software compiles each variant of attention for seconds.
      if (!device().info().is_slow)
        expect_a_rounded_step_like(*reference, device(), *model, config_in(precision, false));
    }
  }
}

TEST_P(LlamaStep, RecomputationSavesMemoryAndKeepsEveryBit) {
  for (const DType precision : device().info().precisions) {
    // Only there does a vendor's attention add in the order of its threads.
    if (precision != DType::f32 && GetParam().label == "cuda") continue;
    for (const auto& [name, model] : all_models()) {
      SCOPED_TRACE(fmt::format("{} in {}", name, precision));
      StepConfig config = config_in(precision, true);
      Tuning keeping(device(), *model, config);
      config.checkpointing = {GradientCheckpointing::kAllBlocks};
      Tuning recomputing(device(), *model, config);
      for (int step = 0; step < 2; ++step) {
        const Batch batch = random_batch(config.micro_batch, step);
        EXPECT_EQ(recomputing.step(batch).loss, keeping.step(batch).loss);
      }
      EXPECT_TRUE(recomputing.all(Role::weight) == keeping.all(Role::weight));
      EXPECT_LT(recomputing.need().working_bytes, keeping.need().working_bytes);
    }
  }
}

TEST_P(LlamaStep, AFrozenWeightIsOneVariableThatNeverChanges) {
  for (const DType precision : device().info().precisions) {
    for (const auto& [label, model] : adapted_models()) {
      SCOPED_TRACE(fmt::format("{} in {}", label, precision));
      const StepConfig config = config_in(precision, true);
      Tuning tuning(device(), *model, config);
      const Runtime& runtime = tuning.runtime();
      std::map<VariableName, std::vector<double>> before;
      for (const auto& [name, tensor] : runtime.variables()) before[name] = runtime.read(name, tensor.shape).values();
      tuning.step(random_batch(config.micro_batch, 0));

      for (const Parameter& parameter : parameters_of(*model)) {
        EXPECT_EQ(parameter.trainable, parameter.name.ends_with(kLoraA) || parameter.name.ends_with(kLoraB));
        std::vector<Role> roles;
        for (const auto& [name, tensor] : runtime.variables()) {
          if (name.name.find(parameter.name) == std::string::npos) continue;
          roles.push_back(name.role);
          EXPECT_EQ(runtime.read(name, tensor.shape).values() != before.at(name), parameter.trainable) << name.name;
        }
        if (parameter.trainable) continue;
        ASSERT_EQ(roles.size(), 1) << parameter.name;
        if (parameter.shape.size() == 1) continue;  // a norm's weights stay wide
        EXPECT_EQ(roles[0], precision == DType::f32 ? Role::weight : Role::working_copy) << parameter.name;
      }
    }
  }
}

using Ids = std::vector<int32_t>;

/// Each token's logits, padding included.
std::vector<double> logits_of(Device& device, const Architecture& model, const Graph& graph,
                              const std::vector<std::map<std::string, Ids>>& runs) {
  const Plan plan(device, graph);
  Runtime runtime(device);
  runtime.reserve({&plan, 1});
  write_random_weights(runtime, model);
  Executable executable = runtime.load(plan);
  std::vector<double> logits;
  for (const auto& inputs : runs) {
    for (const auto& [name, ids] : inputs) executable.write(name, std::span(ids));
    executable.run();
    std::ranges::copy(executable.read(port::kLogits).wait().values(), back_inserter(logits));
  }
  return logits;
}

TEST_P(LlamaStep, CachedDecodingEqualsTheUncachedPass) {
  constexpr int32_t kLength = 36;
  const Batch text = random_batch({1, kLength}, 0);
  for (const auto& [name, model] : all_models()) {
    Graph uncached;
    uncached.output(port::kLogits, add_logits(uncached, *model, {1, kLength}));
    const std::vector<double> all =
        logits_of(device(), *model, uncached, {{{port::kTokens, text.tokens}, {port::kPositions, text.positions}}});

    for (const int32_t length : {1, 12}) {
      std::vector<std::map<std::string, Ids>> runs;
      for (int32_t first = 0; first < kLength; first += length) {
        const Batch chunk = text.chunk(first, length);
        runs.push_back(
            {{port::kTokens, chunk.tokens}, {port::kPositions, chunk.positions}, {port::block_tables(kNoWindow), {1}}});
      }
      const Graph cached = decoding_graph(*model, {1, length}, {.cache = {1, {{kNoWindow, 2}}}});
      EXPECT_LE(relative_error(logits_of(device(), *model, cached, runs), all), 2e-5) << name << ' ' << length;
    }
  }
}

WHELP_RUN_ON_EVERY_TARGET(LlamaStep);

/// qkv is cut after 64 tokens, the queries after 128 and the keys after 320; a norm's heads are cut elsewhere again.
TEST(LlamaInPieces, WebGpuTrainsAsTheCpuDoes) {
  const auto cpu = open_device("cpu");
  const auto gpu = open_device("webgpu", {.deterministic = true});
  LlamaConfig sizes = small(qwen3, 1, false);
  sizes.layers = 1;
  sizes.heads = 2;
  sizes.head_size = 128;
  sizes.hidden = 330;
  const Model base = std::make_shared<Llama>(sizes);
  ForwardingDevice device(*gpu);
  for (const DType precision : gpu->info().precisions) {
    device.claimed.max_tensor_bytes = size_of(precision) * (40 << 10);
    const StepConfig config{.micro_batch = {6, 64, precision, true}, .settings = {.loss_scale = 1024}};
    if (precision == DType::f32) {
      for (const Model& model : {base, with_lora(base, 3)}) expect_steps_like(*cpu, device, *model, config);
    } else {
      expect_a_rounded_step_like(*cpu, device, *base, config);
    }
  }
}

/// As Gemma 4's per-layer embeddings always are.
TEST(LlamaInPieces, WebGpuLooksUpATableThatStaysInBf16) {
  const nlohmann::json config{{"model_type", "gemma4_text"},
                              {"vocab_size", 300},
                              {"vocab_size_per_layer_input", 300},
                              {"num_hidden_layers", 1},
                              {"num_attention_heads", 4},
                              {"global_head_dim", 8},
                              {"hidden_size", 32},
                              {"hidden_size_per_layer_input", 330},
                              {"intermediate_size", 32}};
  const Architecture model = read_architecture(config, "Gemma 4").with_narrow_embeddings(true).with_lora({.rank = 3});
  const auto cpu = open_device("cpu");
  const auto gpu = open_device("webgpu", {.deterministic = true});
  ForwardingDevice device(*gpu);
  device.claimed.max_tensor_bytes = 96 << 10;
  expect_steps_like(*cpu, device, model, {.micro_batch = {2, 64}});
}

TEST(LlamaInPieces, SmolLm2CanBePlannedAtWebGpusDefaultLimits) {
  const auto gpu = open_device("webgpu", {.portable = true});
  const Model base = std::make_shared<Llama>(LlamaConfig{});
  for (const Model& model : {base, with_lora(base, 16)}) {
    EXPECT_NO_THROW(plan_step(*gpu, *model, {.micro_batch = {.sequences = 4, .length = 2048, .packed = true}}));
    EXPECT_NO_THROW(Plan(*gpu, decoding_graph(*model, {4, 1}, {.cache = {32, {{kNoWindow, 128}}}})));
  }
}

}  // namespace
}  // namespace whelp::testing
