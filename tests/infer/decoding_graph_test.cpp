#include "infer/decoding_graph.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "device/plan.h"
#include "device/registry.h"
#include "models/registry.h"

namespace whelp {
namespace {

constexpr int kWindow = 8;

Graph step_of(nlohmann::json config, WeightForm weights) {
  config.update({{"vocab_size", 16},
                 {"hidden_size", 32},
                 {"num_hidden_layers", 4},
                 {"sliding_window", kWindow},
                 {"layer_types", {"sliding_attention", "full_attention", "sliding_attention", "full_attention"}}});
  return decoding_graph(read_architecture(config, "config"), {1, 1},
                        {.weights = weights, .cache = {1, {{kWindow, 2}, {kNoWindow, 2}}}});
}

TEST(DecodingGraph, LayersThatShareKeysAndValuesShareTheirCache) {
  for (const int shared : {0, 1, 2}) {
    const Graph step =
        step_of({{"model_type", "gemma4_text"}, {"hidden_size_per_layer_input", 0}, {"num_kv_shared_layers", shared}},
                WeightForm::rows);
    EXPECT_EQ(std::ranges::count(step.variables, Role::cache, [](const auto& entry) { return entry.first.role; }),
              4 - shared);
  }
}

TEST(DecodingGraph, ComputesNoGainsUnlessTheWeightsMayChange) {
  const auto device = open_device("cpu");
  const auto kernels = [&](WeightForm weights) {
    return Plan(*device, step_of({{"model_type", "gemma3_text"}}, weights)).graph.nodes.size();
  };
  EXPECT_EQ(kernels(WeightForm::trained) - kernels(WeightForm::rows), 4 * 6 + 1);
}

}  // namespace
}  // namespace whelp
