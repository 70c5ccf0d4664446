#include <algorithm>
#include <limits>

#include "data/batches/batch.h"
#include "infer/evaluator.h"
#include "infer/scheduler.h"
#include "nn/neuron_layers.h"
#include "support/bad_input.h"
#include "support/models.h"
#include "support/on_every_target.h"
#include "weights/weights.h"

namespace whelp {
namespace {

using Ids = std::vector<int32_t>;
using Logits = std::vector<double>;
using Form = std::optional<WeightForm>;
using testing::relative_error;

constexpr Form kPacked = WeightForm::trained;
constexpr std::string_view kAlphabet = "\nabcdefghijklmnopqrst";
constexpr int64_t kVocabulary = kAlphabet.size();

/// The width and the neurons are not multiples of 4.
BdhConfig floats(int64_t context) {
  return {.vocabulary = kVocabulary, .context = context, .layers = 2, .heads = 2, .width = 18, .neurons = 22};
}

BdhConfig low_bit(int64_t context) {
  BdhConfig config = floats(context);
  config.encoder = {WeightFormat::ternary};
  config.encoder_v = {WeightFormat::int8};
  config.decoder = {WeightFormat::binary, {255, true}};
  return config;
}

Ids random_ids(int64_t count, uint64_t seed) {
  Random random(seed);
  Ids ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(random.below(kVocabulary));
  return ids;
}

/// A small BDH, and its parallel form as an oracle.
struct Rig {
  Rig(Device& device, const BdhConfig& config, DType decoding = DType::f32)
      : model(config), runtime(device), precision(decoding) {
    runtime.reserve(largest_decoding_plans(device, model, {.precision = precision, .classes = kVocabulary}));
    for (const Form weights : {Form{}, kPacked}) {
      const Plan plan = plan_evaluation(device, model, {}, weights);
      runtime.reserve({&plan, 1});
    }
    for (Parameter& parameter : parameters) parameter.init.deviation = 0.2F;
    initialize_weights(runtime, parameters, 1);
  }

  /// For each token, without padding.
  std::vector<Logits> parallel(std::span<const int32_t> tokens, CodeSource codes = CodeSource::weights) {
    Graph graph;
    graph.output(port::kLogits, add_logits(graph, model, {.length = model.context()}));
    use_low_bit_matmuls(graph, codes);
    Executable executable = runtime.load(Plan(runtime.device(), std::move(graph)));
    Batch batch = Batch::blank(1, model.context());
    std::ranges::copy(tokens, batch.tokens.begin());
    executable.write<int32_t>(port::kTokens, batch.tokens);
    executable.write<int32_t>(port::kPositions, batch.positions);
    executable.run();
    const HostTensor logits = executable.read(port::kLogits).wait();
    const std::vector<double> values = logits.values();
    std::vector<Logits> rows;
    for (int64_t t = 0; t < std::ssize(tokens); ++t) {
      const auto row = values.begin() + t * logits.type.columns();
      rows.emplace_back(row, row + kVocabulary);
    }
    return rows;
  }

  Decoder decoder(DecodingForm form) {
    form.precision = precision;
    form.classes = kVocabulary;
    return {runtime, model, form};
  }

  double loss(const Ids& ids, const PassShape& shape, int64_t window = 0, Form weights = kPacked) {
    TokenArray tokens;
    for (const int32_t id : ids) tokens.push_back(id);
    Evaluator evaluator(runtime, plan_evaluation(runtime.device(), model, shape, weights), shape, window);
    return evaluator.evaluate(tokens.span()).value().loss;
  }

  Bdh model;
  Runtime runtime;
  /// Of decoding. The oracle is in f32.
  DType precision;
  std::vector<Parameter> parameters = parameters_of(model);
};

Logits joined(const std::vector<Logits>& rows) {
  Logits all;
  for (const Logits& row : rows) all.insert(all.end(), row.begin(), row.end());
  return all;
}

/// The logits after the tokens from `first` up to `end`. One alone takes a step, unless it starts the sequence.
Logits feed(Decoder& decoder, const Ids& tokens, int32_t first, int32_t end) {
  std::vector<SampledToken> sampled;
  if (first > 0 && end == first + 1) {
    decoder.begin_batch(std::array{Cursor{0, tokens[first], first}});
    sampled = decoder.step(true).wait();
  } else {
    for (int32_t count = 0; first < end; first += count) {
      count = static_cast<int32_t>(decoder.chunk_for(end - first));
      sampled = decoder.prefill({.position = first + count - 1}, std::span(tokens).subspan(first, count), true).wait();
    }
  }
  return {sampled.at(0).logits.begin(), sampled.at(0).logits.begin() + kVocabulary};
}

/// Feeds two sequences in pieces of many sizes, and gives the larger error against the parallel form. The first has a
/// full fold, a short one before a chunk, and leaves recent tokens behind for the second to forget.
double decoding_error(Rig& rig, const DecodingForm& form) {
  std::vector<int> first(kRecentTokens + 6, 1);
  first.insert(first.end(), {3, 1, 1, 65, 1, 1, 1});
  const std::vector<int> second{2, 1, 1, 5, 1};
  Decoder decoder = rig.decoder(form);
  double worst = 0;
  for (const std::vector<int>& counts : {first, second}) {
    const Ids tokens = random_ids(rig.model.context(), counts.size());
    const std::vector<Logits> parallel = rig.parallel(tokens);
    std::vector<Logits> actual, expected;
    for (int32_t position = 0; const int count : counts) {
      actual.push_back(feed(decoder, tokens, position, position + count));
      position += count;
      expected.push_back(parallel[position - 1]);
    }
    const double error = relative_error(joined(actual), joined(expected));
    if (!(error <= worst) && !std::isnan(worst)) worst = error;
  }
  return worst;
}

class Recurrence : public testing::OnEveryTarget {};

TEST_P(Recurrence, DecodingMatchesTheParallelFormInFloats) {
  Rig rig(device(), floats(150));
  EXPECT_LT(decoding_error(rig, {}), 1e-4);
  EXPECT_LT(decoding_error(rig, {.dense = true}), 1e-4);
  EXPECT_LT(decoding_error(rig, {.packed_state = true}), 0.02);
}

TEST_P(Recurrence, DecodingInSixteenBitsStaysNearTheParallelForm) {
  for (const DType precision : device().info().precisions) {
    if (precision == DType::f32) continue;
    Rig rig(device(), floats(150), precision);
    EXPECT_LT(decoding_error(rig, {}), 0.03) << format_as(precision);
    EXPECT_LT(decoding_error(rig, {.packed_state = true}), 0.03) << format_as(precision);
  }
}

TEST_P(Recurrence, DecodingMatchesTheParallelFormInLowBits) {
  Rig rig(device(), low_bit(150));
  EXPECT_LT(decoding_error(rig, {}), 0.02);
  EXPECT_LT(decoding_error(rig, {.dense = true}), 0.02);
  EXPECT_LT(decoding_error(rig, {.packed_state = true}), 0.02);
}

TEST_P(Recurrence, APackedStateFoldsItsRecentTokensAsAChunkWould) {
  Rig rig(device(), floats(150));
  constexpr int32_t kEnd = 2 * kRecentTokens + 8;
  const Ids tokens = random_ids(kEnd, 3);
  Decoder decoder = rig.decoder({.packed_state = true});
  feed(decoder, tokens, 0, 2);
  const Logits by_chunks = feed(decoder, tokens, 2, kEnd);

  feed(decoder, tokens, 0, 2);
  Logits by_tokens;
  for (int32_t t = 2; t < kEnd; ++t) by_tokens = feed(decoder, tokens, t, t + 1);
  EXPECT_LT(relative_error(by_tokens, by_chunks), 1e-3);
}

TEST_P(Recurrence, ASequenceThatBreaksLeavesNothingInItsSlot) {
  Rig rig(device(), floats(16));
  const Parameter& table = rig.parameters.front();
  ASSERT_EQ(table.name, "embed.weight");
  HostTensor rows = read_weight(rig.runtime, table);
  constexpr int32_t kBroken = 9;
  rows.as<float>()[kBroken * rows.type.columns()] = std::numeric_limits<float>::quiet_NaN();
  write_weight(rig.runtime, table, rows);

  Decoder decoder = rig.decoder({.packed_state = true});
  const auto sound_logits = [&] {
    const Ids tokens{1, 2, 3, 4, 5};
    feed(decoder, tokens, 0, 2);
    feed(decoder, tokens, 2, 3);
    return feed(decoder, tokens, 3, 5);
  };
  const Logits expected = sound_logits();
  for (int32_t t = 0; t < 4; ++t) feed(decoder, {1, kBroken, kBroken, kBroken}, t, t + 1);
  EXPECT_EQ(sound_logits(), expected);
}

TEST_P(Recurrence, ChunksScoreAsTheParallelFormDoes) {
  const Ids ids = random_ids(400, 4);
  for (const auto& [config, tolerance] : {std::pair{floats(40), 1e-5}, {low_bit(40), 1e-3}}) {
    Rig rig(device(), config);
    const double expected = rig.loss(ids, {.sequences = 3, .length = 40}, 0, {});
    EXPECT_NEAR(rig.loss(ids, {.sequences = 3, .length = 40}), expected, tolerance);
    EXPECT_NEAR(rig.loss(ids, {.sequences = 3, .length = 7, .state = StateForm::f32}, 40), expected, tolerance);
    EXPECT_NEAR(rig.loss(ids, {.sequences = 3, .length = 7, .state = StateForm::int8}, 40), expected, 0.01);
  }
}

TEST_P(Recurrence, ALaterTokenNeverChangesAnEarlierLogit) {
  for (const BdhConfig& config : {floats(40), low_bit(40)}) {
    Rig rig(device(), config);
    Ids tokens = random_ids(40, 5);
    for (const int changed : {39, 17, 1}) {
      const std::vector<Logits> before = rig.parallel(tokens);
      tokens[changed] = static_cast<int32_t>((tokens[changed] + 1) % kVocabulary);
      const std::vector<Logits> after = rig.parallel(tokens);
      EXPECT_EQ(std::ranges::mismatch(before, after).in1 - before.begin(), changed);
    }
  }
}

WHELP_RUN_ON_EVERY_TARGET(Recurrence);
INSTANTIATE_TEST_SUITE_P(Plain, Recurrence, ::testing::Values(testing::Target{"reference", "reference"}),
                         [](const auto& target) { return target.param.label; });

class OnReference : public ::testing::Test {
 protected:
  /// The 20 tokens after the prompt, when the model sees at most `limit` and then starts again from `kept`.
  Ids greedy(Rig& oracle, const std::string& prompt, size_t limit, size_t kept) const {
    Ids tokens = tokenizer->encode(prompt).span().ids();
    for (size_t seen = std::min(tokens.size(), limit); tokens.size() < prompt.size() + 20;
         seen = seen < limit ? seen + 1 : kept) {
      const Logits logits = oracle.parallel(std::span(tokens).last(seen)).back();
      tokens.push_back(static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin()));
    }
    return {tokens.end() - 20, tokens.end()};
  }

  std::unique_ptr<Device> device = open_device("reference");
  std::unique_ptr<Tokenizer> tokenizer = character_tokenizer({&kAlphabet, 1});
};

TEST_F(OnReference, TheStateRestartsWithOneNoticeUnlessThatIsOff) {
  Rig rig(*device, floats(8));
  Rig unlimited(*device, floats(40));
  Decoder decoder = rig.decoder({});
  for (const std::string prompt : {"a", "abc", "abcdefgh", "tsrqponmlkjih"}) {
    std::vector<std::string> notices;
    const auto generate = [&](bool restart) {
      const GenerateOptions options{.prompt = prompt, .max_tokens = 20, .temperature = 0, .restart = restart};
      return generate_alone(decoder, PromptBuilder(*tokenizer), options, {},
                            [&](std::string_view line) { notices.emplace_back(line); })
          .ids;
    };
    EXPECT_EQ(generate(false), greedy(unlimited, prompt, 40, 40));
    EXPECT_TRUE(notices.empty());
    EXPECT_EQ(generate(true), greedy(unlimited, prompt, 8, 2));
    ASSERT_EQ(notices.size(), 1);
    EXPECT_TRUE(mentions(notices[0], {"context of 8", "latest 2 tokens", "restart = false"}));
  }
}

TEST_F(OnReference, AWindowOfChunksMayExceedTheContext) {
  const Ids ids = random_ids(90, 6);
  const double expected = Rig(*device, floats(40)).loss(ids, {.length = 40});
  EXPECT_NEAR(Rig(*device, floats(8)).loss(ids, {.sequences = 2, .length = 8, .state = StateForm::f32}, 40), expected,
              1e-5);
}

TEST_F(OnReference, CodesFollowTheMasterWeightsOnceRefreshed) {
  Rig rig(*device, low_bit(8));
  const Ids tokens = random_ids(8, 7);
  const std::vector<Logits> before = rig.parallel(tokens);
  EXPECT_EQ(rig.parallel(tokens, CodeSource::variables), before);

  for (const Parameter& parameter : rig.parameters) {
    if (!is_low_bit(parameter)) continue;
    HostTensor weights = read_weight(rig.runtime, parameter);
    std::ranges::reverse(weights.as<float>());
    rig.runtime.write({Role::weight, parameter.name}, weights);
  }
  EXPECT_NE(rig.parallel(tokens), before);
  EXPECT_EQ(rig.parallel(tokens, CodeSource::variables), before);
  refresh_codes(rig.runtime, rig.parameters);
  EXPECT_EQ(rig.parallel(tokens, CodeSource::variables), rig.parallel(tokens));
}

TEST_F(OnReference, DecodingHoldsNoFloatsOfALowBitMatrix) {
  for (const Plan& plan : largest_decoding_plans(*device, Bdh(low_bit(8)), {.classes = kVocabulary})) {
    for (const auto& [name, id] : plan.graph.variables) {
      EXPECT_TRUE(name.role != Role::weight || name.name == "embed.weight" || name.name == "lm_head") << name.name;
    }
    EXPECT_TRUE(std::ranges::none_of(plan.graph.nodes, [](const Node& node) { return node.op.is<op::Dequantize>(); }));
  }
}

}  // namespace
}  // namespace whelp
