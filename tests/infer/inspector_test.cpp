#include "infer/inspector.h"

#include "infer/tracer.h"
#include "support/models.h"
#include "support/on_every_target.h"
#include "weights/weights.h"

namespace whelp {
namespace {

using Ids = std::vector<int32_t>;

Inspector inspector_of(Device& device, const Architecture& model, DType precision = DType::f32,
                       WeightForm weights = WeightForm::rows) {
  Runtime runtime(device);
  const Plan plan(device, evaluation_graph(model, {.precision = precision}, weights));
  runtime.reserve({&plan, 1});
  std::vector<Parameter> parameters = parameters_of(model);
  for (Parameter& parameter : parameters) parameter.init.deviation = 0.2F;
  initialize_weights(runtime, parameters, 1);
  return {std::move(runtime), model, precision, weights};
}

/// The second layer's attention and firing, the log-probabilities, and every activation.
std::vector<std::vector<double>> findings(Inspector inspector, const Architecture& model) {
  const Ids ids{3, 1, 4, 1, 5, 9, 2, 6, 5};
  std::vector<std::vector<double>> all(3);
  const auto append = [&](int kind, const auto& values) { std::ranges::copy(values, std::back_inserter(all[kind])); };

  const Trace trace = trace_layer(inspector, ids, 1);
  append(0, trace.attention);
  append(0, trace.firing);
  for (const auto& logprobs : inspector.logprobs(std::vector<Ids>{ids, {2, 7, 1}})) append(1, logprobs);
  std::vector<std::string> names;
  for (const NamedActivation& activation : model.layers().activations()) names.push_back(activation.name);
  for (const auto& [name, rows] : inspector.activations(ids, names)) append(2, rows.values());
  return all;
}

class Inspecting : public testing::OnEveryTarget {};

TEST_P(Inspecting, FollowsTheReferenceInEveryPrecisionAndInInt8) {
  const auto reference = open_device("reference");
  const Gpt2 gpt2({.vocabulary = 10, .context = 64, .layers = 2, .heads = 2, .width = 16});
  const Bdh bdh({.vocabulary = 10, .context = 64, .layers = 2, .heads = 2, .width = 16, .neurons = 24});
  for (const Architecture* model : std::initializer_list<const Architecture*>{&gpt2, &bdh}) {
    const auto expected = findings(inspector_of(*reference, *model), *model);
    const auto check = [&](DType precision, WeightForm weights, double tolerance) {
      const auto found = findings(inspector_of(device(), *model, precision, weights), *model);
      for (size_t kind = 0; kind < expected.size(); ++kind) {
        EXPECT_LT(testing::relative_error(found[kind], expected[kind]), tolerance) << format_as(precision) << kind;
      }
    };
    for (const DType precision : device().info().precisions) {
      check(precision, WeightForm::rows, precision == DType::f32 ? 1e-4 : 0.05);
    }
    check(DType::f32, WeightForm::int8, 0.05);
  }
}

WHELP_RUN_ON_EVERY_TARGET(Inspecting);

TEST(Inspector, ASequenceScoresTheSameInAnyBatch) {
  const auto device = open_device("cpu");
  const Gpt2 model({.vocabulary = 10, .context = 3000, .layers = 1, .heads = 1, .width = 8});
  Inspector inspector = inspector_of(*device, model);
  // More than one batch of the longest, whose length is no power of two.
  std::vector<Ids> sequences;
  for (const int length : {5, 3000, 1, 2100, 33, 2999, 34}) {
    Ids& ids = sequences.emplace_back();
    for (int i = 0; i < length; ++i) ids.push_back((i * i + length) % 10);
  }
  const std::vector<float> before_growth = inspector.logprobs({&sequences.front(), 1}).front();
  const std::vector<std::vector<float>> together = inspector.logprobs(sequences);
  EXPECT_EQ(together.front(), before_growth);
  for (size_t i = 0; i < sequences.size(); ++i) {
    const std::vector<float> alone = inspector.logprobs({&sequences[i], 1}).front();
    ASSERT_EQ(alone.size(), sequences[i].size() - 1);
    for (size_t t = 0; t < alone.size(); ++t) ASSERT_NEAR(together[i].at(t), alone[t], 1e-5) << i << ' ' << t;
  }
}

TEST(Inspector, ATraceShowsNoAttentionOutsideTheWindow) {
  const auto device = open_device("reference");
  const Architecture model = model_of({.vocabulary = 10, .context = 8}, [](const nn::Scope& root) {
    const nn::Table table = nn::table(root / "table", 10, 4);
    const nn::Value qkv = nn::linear(root / "qkv", nn::token_embedding(table), 12);
    return nn::output_head(nn::causal_attention(root / "attention", qkv, {.heads = 1, .window = 2}), table);
  });
  Inspector inspector = inspector_of(*device, model);
  const std::vector<float> attention = trace_layer(inspector, Ids{3, 1, 4, 1}, 0).attention;
  const std::span last = std::span(attention).last(4);
  EXPECT_EQ(last[0] + last[1], 0);
  EXPECT_GT(std::min(last[2], last[3]), 0);
  EXPECT_NEAR(last[2] + last[3], 1, 1e-6);
}

}  // namespace
}  // namespace whelp
