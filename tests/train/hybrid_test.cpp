#include <nlohmann/json.hpp>
#include <numeric>

#include "support/models.h"
#include "support/on_every_target.h"
#include "train/step/step.h"
#include "weights/weights.h"

namespace whelp {
namespace {

constexpr int64_t kVocabulary = 19;
constexpr int64_t kLength = 74;

Architecture tiny(const char* family_settings) {
  nlohmann::json config{
      {"vocab_size", kVocabulary}, {"num_hidden_layers", 4},  {"hidden_size", 16}, {"num_attention_heads", 2},
      {"num_key_value_heads", 1},  {"intermediate_size", 24}, {"head_dim", 8}};
  config.update(nlohmann::json::parse(family_settings));
  return read_architecture(config, "config");
}

std::vector<Architecture> hybrids() {
  return {tiny(R"({"model_type": "qwen3_5_text", "linear_num_key_heads": 1, "linear_num_value_heads": 2,
                   "linear_key_head_dim": 8, "linear_value_head_dim": 8})"),
          tiny(R"({"model_type": "lfm2", "full_attn_idxs": [1], "block_auto_adjust_ff_dim": false})")};
}

/// Only the rows after the first have labels.
Batch packed_rows(std::span<const int> lengths, int32_t first_rows_token) {
  Batch batch = Batch::blank(1, kLength);
  for (auto row = batch.positions.begin(); const int length : lengths) {
    std::iota(row, row + length, 0);
    row += length;
  }
  Random random(1);
  std::fill_n(batch.tokens.begin(), lengths.front(), first_rows_token);
  for (int64_t t = lengths.front(); t < kLength; ++t) {
    batch.tokens[t] = static_cast<int32_t>(random.below(kVocabulary));
    batch.targets[t] = static_cast<int32_t>(random.below(kVocabulary));
  }
  return batch;
}

class HybridModels : public testing::OnEveryTarget {
 protected:
  std::vector<std::vector<double>> losses_and_gradients(const Architecture& model, const std::vector<Batch>& batches,
                                                        const GradientCheckpointing& checkpointing = {}) {
    StepConfig config{.micro_batch = {.length = kLength, .packed = true}};
    config.checkpointing = checkpointing;
    const std::vector<Plan> plans = plan_step(device(), model, config);
    Runtime runtime(device());
    runtime.reserve(plans);
    std::vector<Parameter> parameters = parameters_of(model);
    for (Parameter& parameter : parameters) parameter.init.deviation = 0.4F;
    initialize_weights(runtime, parameters, 1);
    TrainingStep step(runtime, plans, config);
    std::vector<std::vector<double>> results;
    for (const Batch& batch : batches) {
      std::vector<double>& numbers = results.emplace_back(1, step.run(batch, 0, Random(0)).wait().loss);
      for (const Parameter& parameter : parameters) {
        const HostTensor gradient = runtime.read({Role::gradient, parameter.name}, parameter.shape);
        numbers.insert(numbers.end(), gradient.as<float>().begin(), gradient.as<float>().end());
      }
    }
    return results;
  }
};

TEST_P(HybridModels, NoStateRunsOnIntoTheNextPackedRow) {
  for (const Architecture& model : hybrids()) {
    for (const std::array lengths : {std::array{1, 3, 70}, {70, 1, 3}}) {
      Batch one_row = packed_rows(lengths, 0);
      std::iota(one_row.positions.begin(), one_row.positions.end(), 0);
      const auto results = losses_and_gradients(model, {packed_rows(lengths, 0), packed_rows(lengths, 1), one_row});
      EXPECT_LT(testing::relative_error(results[1], results[0]), 1e-5);
      EXPECT_GT(testing::relative_error(results[2], results[0]), 1e-2);
    }
  }
}

TEST_P(HybridModels, CheckpointingAndOffloadingKeepEveryBit) {
  const bool offloads = device().info().rates.offload_bytes_per_second > 0;
  const std::vector batches{packed_rows(std::array{1, 3, 70}, 0)};
  for (const Architecture& model : hybrids()) {
    EXPECT_TRUE(losses_and_gradients(model, batches, {4, offloads}) == losses_and_gradients(model, batches));
  }
}

WHELP_RUN_ON_EVERY_TARGET(HybridModels);

}  // namespace
}  // namespace whelp
