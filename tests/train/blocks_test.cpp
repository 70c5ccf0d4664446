#include <nlohmann/json.hpp>

#include "device/host_device.h"
#include "graph/uses.h"
#include "models/inference_weights.h"
#include "support/models.h"
#include "support/on_every_target.h"
#include "support/random_blocks.h"
#include "train/step/step.h"
#include "weights/weights.h"
#include "whelp/error.h"

// A model that keeps blocks, against the same model with their weights as floats.

namespace whelp::testing {
namespace {

constexpr int64_t kVocabulary = 77;
constexpr int64_t kLength = 24;

/// Neighbours differ in type, and every fifth matrix stays floats.
Architecture with_mixed_blocks(const Architecture& model) {
  constexpr std::array kTypes{DType::q8_0, DType::q4_0, DType::q5_1, DType::f32, DType::iq4_nl};
  BlockTypes types;
  for (const Parameter& parameter : parameters_of(model)) {
    if (parameter.takes_blocks()) types.emplace(parameter.name, kTypes[types.size() % kTypes.size()]);
  }
  return model.with_blocks(types);
}

Architecture tiny(const char* family_settings) {
  nlohmann::json config{
      {"vocab_size", kVocabulary}, {"num_hidden_layers", 2},  {"hidden_size", 64}, {"num_attention_heads", 4},
      {"num_key_value_heads", 2},  {"intermediate_size", 96}, {"head_dim", 16}};
  config.update(nlohmann::json::parse(family_settings));
  return with_mixed_blocks(read_architecture(config, "config").with_lora({.rank = 8}));
}

Architecture tied_qwen() { return tiny(R"({"model_type": "qwen2", "tie_word_embeddings": true})"); }

/// With stacks and a tied head, flipped matrices, experts, and columns in the order of a file.
std::vector<Architecture> models() {
  const Gpt2 gpt2({.vocabulary = kVocabulary, .context = kLength, .layers = 2, .heads = 2, .width = 32, .tied = false});
  return {
      tied_qwen(), with_mixed_blocks(gpt2.with_lora({.rank = 8})),
      tiny(R"({"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32})"),
      tiny(R"({"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"],
                   "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 8,
                   "linear_value_head_dim": 16})")};
}

StoredWeight random_weight(const Parameter& parameter) {
  Random random = Random(5).fork(parameter.name);
  if (parameter.is_kept_as_blocks())
    return random_blocks({*parameter.kept_as, parameter.shape_of_blocks()}, 0.1, random);
  HostTensor weight = HostTensor::zeros({DType::f32, parameter.shape});
  random.fill_normal(weight.as<float>(), parameter.init.mean, 0.1F);
  return weight;
}

Batch random_batch(int64_t length) {
  Batch batch = Batch::blank(1, length);
  Random random(1);
  for (auto* ids : {&batch.tokens, &batch.targets}) {
    std::ranges::generate(*ids, [&] { return static_cast<int32_t>(random.below(kVocabulary)); });
  }
  return batch;
}

/// In a step of `held`, whose files are those of `stored`.
std::vector<double> gradients(Device& device, const Architecture& held, const Architecture& stored,
                              const StepConfig& config) {
  const std::vector<Plan> plans = plan_step(device, held, config);
  Runtime runtime(device);
  runtime.reserve(plans);
  load_weights(runtime, parameters_of(stored), random_weight);
  TrainingStep step(runtime, plans, config);
  step.run(random_batch(kLength), 0, Random(0)).wait();
  std::vector<double> values;
  for (const auto& [name, tensor] : runtime.variables()) {
    if (name.role == Role::gradient)
      std::ranges::copy(runtime.read(name, tensor.shape).values(), back_inserter(values));
  }
  return values;
}

std::vector<double> logits(Device& device, const Architecture& held, const Architecture& stored, int64_t length,
                           BlockUse use, WeightForm form = WeightForm::rows) {
  Graph graph;
  graph.output(port::kLogits, add_logits(graph, held, {.length = length}));
  use_inference_weights(graph, form, use);
  const Plan plan(device, std::move(graph));
  Runtime runtime(device);
  runtime.reserve({&plan, 1});
  load_weights(runtime, parameters_of(stored), random_weight);
  Executable executable = runtime.load(plan);
  const Batch batch = random_batch(length);
  write_text(executable, batch.tokens, batch.positions, batch.lengths);
  executable.run();
  return executable.read(port::kLogits).wait().values();
}

void expect_the_gradients_of_floats(Device& device, const Architecture& model, DType precision) {
  SCOPED_TRACE(std::string(model.family().title) + ' ' + std::string(format_as(precision)));
  ASSERT_GT(model.blocks().size(), 5U);
  StepConfig config{.micro_batch = {.length = kLength, .precision = precision}};
  const std::vector<double> expected = gradients(device, model.with_blocks({}), model, config);
  config.micro_batch.loss_chunk = 16;
  config.checkpointing.blocks = GradientCheckpointing::kAllBlocks;
  EXPECT_LE(relative_error(gradients(device, model, model, config), expected), precision == DType::f32 ? 2e-5 : 3e-2);
}

class BlockModels : public OnEveryTarget {
 protected:
  /// A GPU in software compiles for seconds.
  std::vector<Architecture> own_models() { return device().info().is_slow ? std::vector{tied_qwen()} : models(); }
};

TEST_P(BlockModels, TrainAsTheirWeightsDo) {
  for (const Architecture& model : own_models()) {
    for (const DType precision : device().info().precisions) {
      if (precision != DType::f16) expect_the_gradients_of_floats(device(), model, precision);
    }
  }
}

TEST_P(BlockModels, ScoreAndDecodeAsTheirWeightsDo) {
  const auto reference = open_device("reference");
  for (const Architecture& model : own_models()) {
    for (const int64_t length : {int64_t{3}, kLength}) {
      SCOPED_TRACE(std::string(model.family().title) + ' ' + std::to_string(length));
      const std::vector<double> expected = logits(*reference, model.with_blocks({}), model, length, BlockUse::scoring);
      EXPECT_LE(relative_error(logits(device(), model, model, length, BlockUse::scoring), expected), 2e-5);
      // Each matmul may move its input by 0.5%.
      EXPECT_LE(relative_error(logits(device(), model, model, length, BlockUse::decoding), expected), 4e-2);
    }
  }
}

WHELP_RUN_ON_EVERY_TARGET(BlockModels);

TEST(Blocks, OfSeveralTypesAreStacked) {
  const auto device = open_device("reference");
  ASSERT_TRUE(device->info().stacks_matmuls);
  for (const Architecture& model : models()) expect_the_gradients_of_floats(*device, model, DType::f32);
}

TEST(Blocks, StayBesideInt8Rows) {
  const auto device = open_device("reference");
  for (const Architecture& model : models()) {
    EXPECT_LE(relative_error(logits(*device, model, model, 3, BlockUse::decoding, WeightForm::int8),
                             logits(*device, model, model, 3, BlockUse::decoding)),
              4e-2);
  }
}

/// So many tokens make a matrix small enough for gradient checkpointing to keep, were it an activation.
TEST(Blocks, AreDequantizedForOneNodeAndNeverAsAWholeTable) {
  const auto device = open_device("reference");
  for (const Architecture& model : models()) {
    for (const int64_t blocks : {int64_t{0}, GradientCheckpointing::kAllBlocks}) {
      StepConfig config{.micro_batch = {.sequences = 512, .length = kLength}};
      config.checkpointing.blocks = blocks;
      const Graph graph = plan_step(*device, model, config).front().graph;
      const Uses uses(graph);
      const auto is_copy = [](const Node& node) { return node.op.is<op::DequantizeBlocks>(); };
      EXPECT_GT(std::ranges::count_if(graph.nodes, is_copy), 8);
      for (const Node& node : graph.nodes) {
        if (!is_copy(node) && !node.op.is<op::Rearrange>()) continue;
        EXPECT_EQ(uses.readers[node.outputs[0]].size(), 1U);
      }
      for (const Parameter& table : graph.parameters) {
        if (!table.is_head && !table.is_embedding) continue;
        for (const int reader : uses.readers[table.value]) EXPECT_FALSE(is_copy(graph.nodes[reader]));
      }
    }
  }
}

TEST(Blocks, AreUsedInPlaceOnTheHostUntilAProgramKnowsAnotherAddress) {
  const auto device = open_device("cpu");
  const Architecture model = tied_qwen();
  const Plan plan(*device, evaluation_graph(model, {}, WeightForm::rows));
  const std::vector<Parameter> parameters = parameters_of(model);
  const Parameter& matrix = *std::ranges::find_if(
      parameters, [](const Parameter& parameter) { return parameter.is_kept_as_blocks() && !parameter.is_embedding; });
  for (const bool is_late : {false, true}) {
    Runtime runtime(*device);
    runtime.reserve({&plan, 1});
    if (is_late) runtime.load(plan);
    const std::byte* stored = nullptr;
    load_weights(runtime, {&matrix, 1}, [&](const Parameter& parameter) {
      StoredWeight weight = random_weight(parameter);
      stored = weight.bytes.data();
      return weight;
    });
    EXPECT_EQ(host_pointer(runtime.variables().at(kept_name(matrix)).address()) == stored, !is_late);
    EXPECT_TRUE(std::ranges::equal(runtime.read(kept_name(matrix), matrix.shape).bytes, random_weight(matrix).bytes));
  }
}

TEST(Blocks, AreRefusedInFp8) {
  const StepConfig config{.micro_batch = {.length = kLength, .precision = DType::bf16}, .fp8 = true};
  EXPECT_THROW(plan_step(*open_device("reference"), tied_qwen(), config), InputError);
}

}  // namespace
}  // namespace whelp::testing
