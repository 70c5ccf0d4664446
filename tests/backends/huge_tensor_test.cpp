#include "backends/trial.h"
#include "support/on_every_target.h"

namespace whelp::testing {
namespace {

/// A head over the same eight tokens again and again, whose summed loss and gradients are a multiple of theirs.
Case repeated_tokens(int64_t repeats) {
  return {"", [=](Trial& t) {
            constexpr int64_t kClasses = 65536;
            const Value table = t.weight({8, 16});
            const Value head = t.weight({kClasses, 16}, {0, 0.3});
            const Value weight = t.f32_weight({kClasses}, {1, 0.1});
            std::vector<double> ids;
            std::vector<double> targets;
            for (int64_t token = 0; token < 8 * repeats; ++token) {
              ids.push_back(static_cast<double>(token % 8));
              targets.push_back(static_cast<double>(token % 8 * 9001));
            }
            const Value hidden = gelu(matmul(embedding(table, t.integers(ids)), head, {.transpose_b = true}));
            return cross_entropy(layer_norm(hidden, weight, {}), t.integers(targets), kClasses).total;
          }};
}

class HugeTensor : public OnEveryTarget {};

TEST_P(HugeTensor, MoreThanTwoBillionElements) {
  if (std::getenv("WHELP_TEST_HUGE") == nullptr) {  // NOLINT(concurrency-mt-unsafe)
    GTEST_SKIP() << "set WHELP_TEST_HUGE=1 on a device with 64 GiB";
  }
  constexpr int64_t kRepeats = 4608;  // an eighth of the rows lies past element 2^31
  Results expected = Trial(repeated_tokens(1), {DType::f64, DType::f32}).run(*open_device("reference"), false);
  const Results actual = Trial(repeated_tokens(kRepeats), {DType::f32, DType::f32}).run(device(), true);
  for (auto& [name, values] : expected) {
    if (name != "y" && !name.starts_with('d')) continue;
    for (double& value : values) value *= kRepeats;
    EXPECT_LE(relative_error(actual.at(name), values), 1e-3) << name;
  }
}

WHELP_RUN_ON_EVERY_TARGET(HugeTensor);

}  // namespace
}  // namespace whelp::testing
