#include <array>

#include "backends/trial.h"
#include "support/on_every_target.h"

namespace whelp::testing {
namespace {

/// A tangle of operations that reuse each other's results and share weights, as no tidy model does.
Value tangle(Trial& t, uint64_t seed) {
  Random random(seed);
  const Shape shape{8, 8};
  const Value weight = t.weight(shape, {0, 0.35});
  const Value bias = t.weight({8});
  const Value gain = t.weight({8}, {1, 0.2});
  std::vector<Value> values{matmul(t.activation(shape) * gain, weight, {.bias = bias})};
  const auto recent = [&] {
    return values[values.size() - 1 - random.below(std::min<int64_t>(std::ssize(values), 4))];
  };
  for (int64_t remaining = 3 + random.below(12); remaining > 0; --remaining) {
    const Value x = values.back();
    switch (random.below(19)) {
      case 0: values.push_back(gelu(x)); break;
      case 1: values.push_back(dropout(x, 0.1F)); break;
      case 2: values.push_back(layer_norm(x, {}, {}, 0.1F)); break;
      case 3: values.push_back(matmul(x, weight, {.bias = bias})); break;
      case 4: values.push_back(matmul(x, weight, {.transpose_b = true})); break;
      case 5: values.push_back(x + recent()); break;
      case 6: values.push_back(recent() + x); break;
      case 7: values.push_back(tanh(x * recent())); break;
      case 8: values.push_back(x * sigmoid(x)); break;
      case 9: values.push_back(x - gain * 0.5); break;
      case 10: values.push_back(x - row_mean(recent())); break;
      case 11: values.push_back(concat(std::array{slice(x, 4, 4), -slice(recent(), 0, 4)})); break;
      case 12: values.push_back(reshape(layer_norm(reshape(x, {16, 4}), {}, {}, 0.1F), shape)); break;
      case 13: values.push_back(reshape(gelu(reshape(x, {4, 16})), shape)); break;
      case 14: values.push_back(checkpoint(x + sin(x))); break;
      case 15: values.push_back(x * gain); break;
      case 16: values.push_back(x * sigmoid(gain + bias)); break;
      case 17: values.push_back(x + gain * row_mean(recent())); break;
      default: values.push_back(checkpoint(gelu(x)));
    }
    if (random.below(10) == 0) t.observe(recent());
  }
  return values.back();
}

class RandomGraphs : public OnEveryTarget {};

TEST_P(RandomGraphs, FusionCheckpointingAndSharedMemoryChangeNothing) {
  const auto reference = open_device("reference");
  const bool offloads = device().info().rates.offload_bytes_per_second > 0;
  // A GPU compiles kernels for each graph.
  const uint64_t graphs = device().info().is_asynchronous ? 100 : 600;
  for (uint64_t seed = 0; seed < graphs; ++seed) {
    const Case test{"", [=](Trial& t) { return tangle(t, seed); }};
    const bool accumulate = seed % 2 == 0;
    const Results expected = Trial(test, {DType::f64, DType::f32, accumulate}).run(*reference, false);
    const Results actual =
        Trial(test, {DType::f32, DType::f32, accumulate})
            .run(device(), true,
                 {.checkpointing = {.blocks = static_cast<int64_t>(seed % 7), .offloads = offloads && seed % 3 == 0}});
    for (const auto& [name, values] : expected) {
      ASSERT_LE(relative_error(actual.at(name), values), 2e-5) << name << " of graph " << seed;
    }
  }
}

WHELP_RUN_ON_EVERY_TARGET(RandomGraphs);

}  // namespace
}  // namespace whelp::testing
