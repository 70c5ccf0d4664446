#include <fmt/format.h>

#include "models/lora.h"
#include "support/forwarding_device.h"
#include "support/models.h"
#include "support/on_every_target.h"
#include "support/paper_device.h"
#include "train/tuning.h"
#include "weights/token_rows.h"

// A step on packed rows of which only the answers have labels, and all that makes it faster or smaller.

namespace whelp::testing {
namespace {

using Model = std::shared_ptr<const Architecture>;
using Rows = std::vector<std::vector<int32_t>>;

constexpr int64_t kVocabulary = 37;
constexpr int64_t kLength = 72;
constexpr int64_t kLayers = 3;
constexpr int64_t kChunk = 64;

/// At sizes that every stack and every fusion takes.
Model qwen(bool tied = true, int layers = kLayers) {
  return std::make_shared<Llama>(LlamaConfig{.family = LlamaConfig::Family::qwen3,
                                             .vocabulary = kVocabulary,
                                             .context = kLength,
                                             .layers = layers,
                                             .heads = 2,
                                             .key_heads = 1,
                                             .head_size = 64,
                                             .width = 32,
                                             .hidden = 64,
                                             .tied = tied});
}

/// Its last layers take the keys and values of the first two, and each has an embedding of its own.
Model gemma4(int layers) {
  nlohmann::json config{{"model_type", "gemma4_text"},
                        {"vocab_size", kVocabulary},
                        {"vocab_size_per_layer_input", kVocabulary},
                        {"num_hidden_layers", layers},
                        {"num_kv_shared_layers", layers - 2},
                        {"num_attention_heads", 2},
                        {"num_key_value_heads", 1},
                        {"head_dim", 64},
                        {"global_head_dim", 64},
                        {"hidden_size", 32},
                        {"hidden_size_per_layer_input", 16},
                        {"intermediate_size", 64},
                        {"sliding_window", 20}};
  for (int layer = 0; layer < layers; ++layer) {
    config["layer_types"].push_back(layer % 2 == 0 ? "sliding_attention" : "full_attention");
  }
  return std::make_shared<Architecture>(read_architecture(config, "Gemma 4"));
}

Model with_lora(const Model& base, std::optional<DType> frozen_dtype = {}, std::set<std::string> modules = {}) {
  return std::make_shared<Architecture>(base->with_lora({8, 0.5F, std::move(modules), frozen_dtype}));
}

std::map<std::string, Model> models(int layers = kLayers) {
  return {{"full", qwen(true, layers)}, {"LoRA", with_lora(qwen(true, layers))}};
}

/// Each sequence has rows of these lengths, and then padding. A row's tokens follow from its length, and its first
/// third has no labels.
Batch batch_of(const Rows& sequences) {
  Batch batch = Batch::blank(std::ssize(sequences), kLength);
  for (int64_t sequence = 0; sequence < std::ssize(sequences); ++sequence) {
    int64_t at = sequence * kLength;
    for (const int32_t length : sequences[sequence]) {
      Random random(length);
      for (int32_t position = 0; position < length; ++position, ++at) {
        batch.positions[at] = position;
        batch.tokens[at] = static_cast<int32_t>(random.below(kVocabulary));
        if (position >= length / 3) batch.targets[at] = static_cast<int32_t>(random.below(kVocabulary));
      }
    }
  }
  return batch;
}

Batch chats() { return batch_of({{1, 16, 55}, {70}, {33, 2, 30}, {}}); }

/// It takes chats() in two passes.
StepConfig config_in(DType precision) {
  return {
      .micro_batch = {.sequences = 2, .length = kLength, .precision = precision, .packed = true, .loss_chunk = kChunk},
      .micro_batches = 2,
      .settings = {.loss_scale = 1024}};
}

/// Between two ways to compute the same step.
double tolerance_in(DType precision) { return precision == DType::f32 ? 1e-5 : precision == DType::f16 ? 3e-3 : 2e-2; }

void expect_alike(Tuning& actual, const Batch& batch, Tuning& expected, const Batch& expected_batch, double tolerance) {
  EXPECT_NEAR(actual.step(batch).loss, expected.step(expected_batch).loss, tolerance);
  EXPECT_LE(relative_error(actual.all(Role::gradient), expected.all(Role::gradient)), tolerance);
}

void expect_alike(Tuning& actual, Tuning& expected, double tolerance) {
  expect_alike(actual, chats(), expected, chats(), tolerance);
}

class ChatStep : public OnEveryTarget {
 protected:
  /// A GPU in software compiles each variant of attention for seconds.
  [[nodiscard]] std::vector<DType> precisions() const {
    return device().info().is_slow ? std::vector{DType::f32} : device().info().precisions;
  }
  /// Only there may a vendor's attention add in the order of its threads.
  [[nodiscard]] static bool keeps_bits(DType precision) {
    return precision == DType::f32 || GetParam().label != "cuda";
  }

  /// Gives the working memory that is left.
  int64_t expect_the_same_bits(const Architecture& model, StepConfig config,
                               const GradientCheckpointing& checkpointing) {
    Tuning keeping(device(), model, config);
    config.checkpointing = checkpointing;
    Tuning recomputing(device(), model, config);
    for (int step = 0; step < 2; ++step) EXPECT_EQ(recomputing.step(chats()).loss, keeping.step(chats()).loss);
    EXPECT_TRUE(recomputing.all(Role::weight) == keeping.all(Role::weight));
    EXPECT_EQ(recomputing.need().variable_bytes[Role::offloaded] > 0, checkpointing.offloads);
    return recomputing.need().working_bytes;
  }
};

TEST_P(ChatStep, PackedRowsTrainAsTheyDoAlone) {
  const Batch apart = batch_of({{1}, {16}, {55}, {70}, {33}, {2}, {30}});
  for (const DType precision : precisions()) {
    for (const auto& [name, model] : models(2)) {
      SCOPED_TRACE(fmt::format("{} in {}", name, precision));
      Tuning packed(device(), *model, config_in(precision));
      Tuning alone(device(), *model,
                   {.micro_batch = {apart.sequences(), kLength, precision}, .settings = {.loss_scale = 1024}});
      expect_alike(packed, chats(), alone, apart, tolerance_in(precision));
    }
  }
}

TEST_P(ChatStep, TheHeadInChunksGivesWhatTheWholeHeadDoes) {
  std::map<std::string, Model> heads = models(1);
  heads["untied"] = qwen(false, 1);
  for (const DType precision : precisions()) {
    for (const auto& [name, model] : heads) {
      for (const int64_t passes : {1, 4}) {
        SCOPED_TRACE(fmt::format("{} in {}, {} passes", name, precision, passes));
        StepConfig config = config_in(precision);
        config.micro_batch.sequences = 4 / passes;
        config.micro_batches = passes;
        Tuning chunked(device(), *model, config);
        config.micro_batch.loss_chunk = 0;
        Tuning whole(device(), *model, config);
        expect_alike(chunked, whole, tolerance_in(precision));

        // No chunk runs, and nothing is left of the step before.
        EXPECT_EQ(chunked.step(Batch::blank(4, kLength)).loss, 0);
        EXPECT_EQ(std::ranges::count(chunked.all(Role::gradient), 0), std::ssize(whole.all(Role::gradient)));
      }
    }
  }
}

TEST_P(ChatStep, TrainableTokensGetTheGradientsOfTheirRowsInTheTables) {
  const std::vector<int32_t> tokens{36, 2, 17};
  for (const DType precision : precisions()) {
    for (const bool tied : {true, false}) {
      SCOPED_TRACE(fmt::format("{}, tied: {}", precision, tied));
      const Architecture model = qwen(tied, 1)->with_trainable_tokens(tokens);
      StepConfig config = config_in(precision);
      config.token_lr_factor = 5;
      Tuning tuning(device(), model, config);
      tuning.step(chats());
      const auto gradient = [&](const Parameter& parameter) {
        return tuning.runtime().read({Role::gradient, parameter.name}, parameter.shape);
      };
      for (const Parameter& table : parameters_of(model)) {
        if (!is_token_table(table)) continue;
        EXPECT_LE(
            relative_error(gradient(token_rows_of(table, 3)).values(), gather_rows(gradient(table), tokens).values()),
            tolerance_in(precision));
      }
    }
  }
}

TEST_P(ChatStep, TrainableTokensUnderLoraKeepTheChunksAndRecomputation) {
  const Architecture model = qwen(true, 2)->with_lora({.rank = 8}).with_trainable_tokens({36, 2, 17});
  const DType precision = precisions().front();
  StepConfig config = config_in(precision);
  EXPECT_GT(plan_step(device(), model, config).front().stages.size(), 1);
  if (keeps_bits(precision)) {
    expect_the_same_bits(model, config, {2, device().info().rates.offload_bytes_per_second > 0});
  }
  Tuning chunked(device(), model, config);
  config.micro_batch.loss_chunk = 0;
  Tuning whole(device(), model, config);
  expect_alike(chunked, whole, tolerance_in(precision));
  EXPECT_FALSE(chunked.runtime().variables().contains({Role::gradient, "model.embed_tokens.weight"}));
}

TEST_P(ChatStep, EachRecomputedBlockSavesMemoryAndKeepsEveryBit) {
  for (const DType precision : precisions()) {
    if (!keeps_bits(precision)) continue;
    for (const auto& [name, model] : models()) {
      SCOPED_TRACE(fmt::format("{} in {}", name, precision));
      const StepConfig config = config_in(precision);
      const int64_t with_one = expect_the_same_bits(*model, config, {1});
      EXPECT_LT(with_one, MemoryNeed(plan_step(device(), *model, config)).working_bytes);
      EXPECT_LT(expect_the_same_bits(*model, config, {2}), with_one);
    }
  }
}

TEST_P(ChatStep, OffloadingKeepsEveryBit) {
  if (device().info().rates.offload_bytes_per_second == 0) GTEST_SKIP() << "this device does not offload";
  for (const DType precision : precisions()) {
    if (!keeps_bits(precision)) continue;
    for (const auto& [name, model] : models(4)) {
      SCOPED_TRACE(fmt::format("{} in {}", name, precision));
      for (const int64_t blocks : {3, 4}) expect_the_same_bits(*model, config_in(precision), {blocks, true});
    }
  }
}

TEST_P(ChatStep, SharedKeysAndValuesKeepEveryBitUnderCheckpointingAndOffloading) {
  const bool offloads = device().info().rates.offload_bytes_per_second > 0;
  expect_the_same_bits(*with_lora(gemma4(4)), config_in(DType::f32), {4, offloads});
}

TEST(ChatStepOnPaper, SharedKeysAndValuesLetEveryBlockBeOffloaded) {
  PaperDevice device;
  StepConfig config = config_in(DType::f32);
  constexpr int kMany = 36;
  config.checkpointing = {kMany, true};
  const auto offloaded_bytes = [&](const Model& model) {
    return MemoryNeed(plan_step(device, *model, config)).variable_bytes[Role::offloaded];
  };
  const int64_t all = offloaded_bytes(qwen(true, kMany));
  EXPECT_GT(all, 0);
  EXPECT_EQ(offloaded_bytes(gemma4(kMany)), all);
  EXPECT_EQ(offloaded_bytes(with_lora(gemma4(kMany))), all);
}

TEST_P(ChatStep, FrozenMatricesInBf16ChangeNothingInF32) {
  // The second has matrices that would not stay aligned in a stack.
  const auto tiny = std::make_shared<Llama>(LlamaConfig{.vocabulary = kVocabulary,
                                                        .context = kLength,
                                                        .layers = 1,
                                                        .heads = 1,
                                                        .key_heads = 1,
                                                        .head_size = 8,
                                                        .width = 8,
                                                        .hidden = 24});
  for (const Model& base : {qwen(true, 1), Model(tiny)}) {
    Tuning narrow(device(), *with_lora(base, DType::bf16), config_in(DType::f32));
    Tuning widened(device(), *with_lora(base), config_in(DType::f32));
    expect_alike(narrow, widened, tolerance_in(DType::f32));
    EXPECT_EQ(narrow.runtime().variables().at({Role::working_copy, "model.layers.0.mlp.up_proj.weight"}).dtype,
              DType::bf16);
    EXPECT_FALSE(narrow.runtime().variables().contains({Role::weight, "model.layers.0.mlp.up_proj.weight"}));
  }
}

TEST_P(ChatStep, FrozenMatricesInFp8StayNearBf16AndLearn) {
  if (!device().info().has_fp8) GTEST_SKIP() << "this device has no fp8";
  const Model model = with_lora(qwen(), DType::e4m3);
  StepConfig config = config_in(DType::bf16);
  Tuning wider(device(), *with_lora(qwen()), config);
  config.fp8 = true;
  Tuning tuning(device(), *model, config);
  for (const Parameter& parameter : parameters_of(*model)) {
    if (parameter.hidden == HiddenLayout::none || parameter.trainable) continue;
    EXPECT_EQ(tuning.runtime().variables().at({Role::working_copy, parameter.name}).dtype, DType::e4m3);
  }

  const double first_loss = tuning.step(chats()).loss;
  EXPECT_NEAR(first_loss, wider.step(chats()).loss, 0.03);
  // e5m2 rounds by 5% on average, and a gradient meets it a dozen times.
  EXPECT_LE(relative_error(tuning.all(Role::gradient), wider.all(Role::gradient)), 0.25);
  for (int step = 0; step < 4; ++step) tuning.step(chats());
  EXPECT_LT(tuning.step(chats()).loss, first_loss - 0.1);

  if (keeps_bits(DType::bf16)) expect_the_same_bits(*model, config, {2});
}

TEST_P(ChatStep, StacksChangeNoOptimizersStep) {
  if (!device().info().stacks_matmuls) GTEST_SKIP() << "this device does not stack matmuls";
  ForwardingDevice unstacked(device());
  unstacked.claimed.stacks_matmuls = false;
  std::map<std::string, Model> all = models(1);
  all["LoRA with gaps"] =
      with_lora(qwen(true, 1), {},
                {"model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.v_proj", "model.layers.0.mlp.up_proj"});
  for (const auto& [name, model] : all) {
    for (const UpdateRule& rule : std::vector<UpdateRule>{SgdRule{}, LambRule{}, MuonRule{}}) {
      SCOPED_TRACE(fmt::format("{}, rule {}", name, rule.index()));
      StepConfig config = config_in(DType::f32);
      config.rule = rule;
      Tuning actual(device(), *model, config);
      Tuning expected(unstacked, *model, config);
      const std::vector<double> before = expected.all(Role::weight);
      const auto change_of = [&](const Tuning& tuning) {
        std::vector<double> change = tuning.all(Role::weight);
        std::ranges::transform(change, before, change.begin(), std::minus{});
        return change;
      };
      expect_alike(actual, expected, tolerance_in(DType::f32));
      // Muon may orthogonalise in bf16.
      EXPECT_LE(relative_error(change_of(actual), change_of(expected)), tolerance_in(DType::bf16));
    }
  }
}

std::vector<Target> targets_and_reference() {
  std::vector<Target> targets = tuned_targets();
  targets.push_back({"reference", "reference", {}});
  return targets;
}

INSTANTIATE_TEST_SUITE_P(On, ChatStep, ::testing::ValuesIn(targets_and_reference()),
                         [](const auto& target) { return target.param.label; });

TEST(ChatStepOnRanks, SumsStacksAndTheChunkedHeadOnce) {
  for (const auto& [name, model] : models(1)) {
    const auto device = open_device("reference");
    device->link(0, 2, {});
    StepConfig config = config_in(DType::f32);
    Tuning alone(*device, *model, config);
    config.micro_batch.sequences = 1;
    config.data_parallel = {.ranks = 2, .all_reduce = DataParallel::AllReduce::on_device, .bucket_bytes = 1 << 10};
    Tuning first_of_two(*device, *model, config);
    const Batch twice = batch_of({{16, 55}, {70}, {16, 55}, {70}});
    EXPECT_NEAR(2 * first_of_two.step(twice).loss, alone.step(twice).loss, 1e-5) << name;
    EXPECT_LE(relative_error(first_of_two.all(Role::gradient), alone.all(Role::gradient)), 1e-5) << name;
  }
}

template <typename... Ops>
int64_t count_of(const Plan& plan) {
  return std::ranges::count_if(plan.graph.nodes, [](const Node& node) { return (node.op.is<Ops>() || ...); });
}

TEST(ChatStepOnPaper, LeavesNoPassThatOnlyMovesOrGatesActivations) {
  PaperDevice device;
  for (const std::string kind : {"full", "LoRA", "LoRA in fp8"}) {
    for (const int64_t recomputed : {0, 2}) {
      SCOPED_TRACE(fmt::format("{}, {} blocks recomputed", kind, recomputed));
      StepConfig config = config_in(DType::bf16);
      config.fp8 = kind == "LoRA in fp8";
      config.checkpointing = {recomputed};
      const Model model = kind == "full" ? qwen() : with_lora(qwen(), config.fp8 ? DType::e4m3 : DType::bf16);
      const std::vector<Plan> plans = plan_step(device, *model, config);
      for (const Plan& pass : std::span(plans).first(2)) {
        EXPECT_EQ((count_of<op::Add, op::Cast, op::Primitive, op::Elementwise, op::FromFp8, op::SwiGlu, op::SwiGluGrad,
                            op::Rotary>(pass)),
                  0);
        EXPECT_EQ(count_of<op::QkRotary>(pass), kLayers + recomputed);
        if (kind == "full") {
          EXPECT_EQ(count_of<op::MatmulSwiGlu>(pass), kLayers + recomputed);
          EXPECT_EQ(count_of<op::MatmulSwiGluGrad>(pass), kLayers);
        } else {
          EXPECT_GE(count_of<op::LoraSwiGlu>(pass), kLayers);
          EXPECT_EQ(count_of<op::LoraSwiGluGrad>(pass), kLayers);
          // The frozen matmul adds to its result, and not the other way round.
          EXPECT_TRUE(std::ranges::none_of(pass.graph.nodes, [](const Node& node) {
            return node.op.is<op::LoraUp>() && node.addends[0] != kAbsent;
          }));
        }
      }
    }
  }
}

}  // namespace
}  // namespace whelp::testing
