#include <algorithm>
#include <cmath>

#include "data/batches/batch.h"
#include "device/registry.h"
#include "infer/evaluator.h"
#include "infer/scheduler.h"
#include "models/loss.h"
#include "support/bad_input.h"
#include "support/models.h"
#include "text/unicode/utf8.h"
#include "weights/weights.h"

namespace whelp {
namespace {

using Ids = std::vector<int32_t>;

std::unique_ptr<Tokenizer> characters_of(std::string_view text) { return character_tokenizer({&text, 1}); }

/// A small model with weights so large that every token and position matters, and its plain forward pass as an oracle.
struct Rig {
  Rig(std::unique_ptr<Tokenizer> chosen, int64_t context)
      : tokenizer(std::move(chosen)),
        model({.vocabulary = tokenizer->size(), .context = context, .layers = 2, .heads = 2, .width = 8}),
        decoder(runtime, model, {.classes = tokenizer->size()}) {
    runtime.reserve(largest_decoding_plans(*device, model, decoder.form()));
    std::vector<Parameter> parameters = parameters_of(model);
    for (Parameter& parameter : parameters) parameter.init.deviation = 0.5;
    initialize_weights(runtime, parameters, 1);
  }

  struct Forward {
    std::vector<double> last_logits;
    double loss;
  };

  Forward forward(std::span<const int32_t> tokens, std::span<const int32_t> targets = {}) {
    Graph graph;
    const Value all_logits = add_logits(graph, model, {.length = std::ssize(tokens)});
    graph.output(port::kLogits, all_logits);
    add_whole_loss(all_logits, model.vocabulary());
    Executable executable = runtime.load(Plan(*device, std::move(graph)));
    const Batch blank = Batch::blank(1, std::ssize(tokens));
    executable.write<int32_t>(port::kTokens, tokens);
    executable.write<int32_t>(port::kPositions, blank.positions);
    executable.write<int32_t>(port::kTargets, targets.empty() ? blank.targets : targets);
    executable.run();
    const HostTensor logits = executable.read(port::kLogits).wait();
    const std::vector<double> values = logits.values();
    const auto last = values.end() - logits.type.columns();
    return {{last, last + model.vocabulary()}, executable.read(port::kLoss).wait().values()[0]};
  }

  int32_t greedy_after(std::span<const int32_t> tokens) {
    const std::vector<double> logits = forward(tokens).last_logits;
    return static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  }

  Generation generate(const GenerateOptions& options, const TextCallback& on_text = {}) {
    notices.clear();
    return generate_alone(decoder, PromptBuilder(*tokenizer), options, on_text,
                          [&](std::string_view line) { notices.emplace_back(line); });
  }

  std::unique_ptr<Device> device = open_device("reference");
  std::unique_ptr<Tokenizer> tokenizer;
  Gpt2 model;
  Runtime runtime{*device};
  Decoder decoder;
  std::vector<std::string> notices;
};

constexpr std::string_view kAlphabet = "\n abcdefghijklmnopqré";

TEST(Generation, SlidesItsWindowWithOneNotice) {
  Rig rig(characters_of(kAlphabet), 8);
  for (const std::string prompt : {"abc", "abcdefgh", "qrabc défgh ijk"}) {
    Ids tokens = rig.tokenizer->encode(prompt).span().ids();
    Ids expected;
    for (size_t window = std::min<size_t>(tokens.size(), 8); expected.size() < 12;
         window = window < 8 ? window + 1 : 6) {
      expected.push_back(rig.greedy_after(std::span(tokens).last(window)));
      tokens.push_back(expected.back());
    }
    EXPECT_EQ(rig.generate({.prompt = prompt, .max_tokens = 12, .temperature = 0}).ids, expected);
    ASSERT_EQ(rig.notices.size(), 1);
    EXPECT_TRUE(mentions(rig.notices[0], {"context of 8", prompt.size() > 8 ? "15 tokens" : "slides"}));
  }
  rig.generate({.prompt = "abc", .max_tokens = 6});
  EXPECT_TRUE(rig.notices.empty());
}

TEST(Generation, StartsAnEmptyPromptOnANewLineIfItCan) {
  Rig rig(characters_of(kAlphabet), 8);
  const Ids expected = rig.generate({.prompt = "\n", .max_tokens = 6, .seed = 0}).ids;
  EXPECT_EQ(rig.generate({.max_tokens = 6, .seed = 0}).ids, expected);
  EXPECT_TRUE(mentions(rig.notices.at(0), {"prompt is empty"}));
  EXPECT_EQ(Rig(characters_of("a"), 1).generate({.max_tokens = 3}).text, "aaa");
}

TEST(Generation, RepeatsItselfForOneSeed) {
  Rig rig(characters_of(kAlphabet), 8);
  const auto text = [&](uint64_t seed) {
    return rig.generate({.max_tokens = 30, .temperature = 3, .seed = seed}).text;
  };
  EXPECT_EQ(text(1), text(1));
  EXPECT_NE(text(1), text(2));
}

TEST(Generation, TakesAFreshSeedAndReportsIt) {
  Rig rig(characters_of(kAlphabet), 8);
  GenerateOptions options{.max_tokens = 60, .temperature = 30};
  const Generation first = rig.generate(options);
  EXPECT_NE(rig.generate(options).text, first.text);
  options.seed = first.seed;
  EXPECT_EQ(rig.generate(options).text, first.text);
}

TEST(Generation, StopsAtAStopStringOrWhenTold) {
  Rig rig(characters_of("abcdefghijkl"), 8);
  GenerateOptions options{.prompt = "a", .max_tokens = 40, .temperature = 5, .seed = 0};
  const std::string whole = rig.generate(options).text;
  int calls = 0;
  EXPECT_EQ(rig.generate(options, [&](std::string_view) { return ++calls < 5; }).text, whole.substr(0, 5));

  options.stop = {whole.substr(37) + "!"};
  EXPECT_EQ(rig.generate(options).text, whole);

  options.stop.push_back(whole.substr(20, 3));
  std::string streamed;
  const Generation stopped = rig.generate(options, [&](std::string_view text) { return streamed += text, true; });
  EXPECT_EQ(stopped.text, whole.substr(0, whole.find(options.stop[1])));
  EXPECT_EQ(stopped.ids.size(), stopped.text.size() + 3);
  EXPECT_EQ(streamed, stopped.text);
}

TEST(Generation, StreamsOnlyWholeCharactersFromBytes) {
  Rig rig(byte_tokenizer(), 8);
  const Generation result = rig.generate({.prompt = "\xff", .max_tokens = 200, .temperature = 5},
                                         [](std::string_view text) { return !find_invalid_utf8(text); });
  ASSERT_EQ(result.ids.size(), 200);
  StreamDecoder decoder;
  const std::string text = decoder.push(std::string(result.ids.begin(), result.ids.end()));
  EXPECT_EQ(result.text, text + decoder.finish());
}

TEST(Generation, RefusesBadOptions) {
  Rig rig(characters_of(kAlphabet), 8);
  EXPECT_TRUE(refuses([&] { rig.generate({.prompt = "aéZ"}); }, {"prompt", "column 3", "'Z' (U+005A)"}));
  EXPECT_TRUE(refuses([&] { rig.generate({.max_tokens = -1}); }, {"max_tokens"}));
  EXPECT_TRUE(refuses([&] { rig.generate({.stop = {""}}); }, {"stop"}));
  EXPECT_TRUE(refuses([&] { rig.generate({.temperature = -1}); }, {"temperature"}));
  EXPECT_TRUE(refuses([&] { rig.generate({.temperature = NAN}); }, {"temperature"}));
  EXPECT_TRUE(refuses([&] { rig.generate({.top_k = -1}); }, {"top_k"}));
  EXPECT_TRUE(refuses([&] { rig.generate({.top_p = 1.5}); }, {"top_p"}));
  EXPECT_TRUE(refuses([&] { rig.generate({.min_p = -0.1}); }, {"min_p"}));
  EXPECT_TRUE(refuses([&] { rig.generate({.repetition_penalty = 0}); }, {"repetition_penalty"}));
  EXPECT_TRUE(refuses([&] { rig.generate({.restart = false}); }, {"restart = false", "BDH"}));
  EXPECT_TRUE(refuses([&] { rig.generate({.alternatives = 21}); }, {"alternatives", "20"}));
  EXPECT_EQ(rig.generate({.max_tokens = 0}).text, "");
}

TEST(Evaluator, AveragesOverConsecutiveWindowsInAnyBatch) {
  Rig rig(characters_of(kAlphabet), 8);
  const TokenArray tokens = rig.tokenizer->encode("a red fence hid half of a frog\nand her cold café");
  const Ids ids = tokens.span().ids();
  double total = 0;
  for (size_t first = 0; first + 1 < ids.size(); first += 5) {
    const size_t count = std::min<size_t>(5, ids.size() - 1 - first);
    total += rig.forward(std::span(ids).subspan(first, count), std::span(ids).subspan(first + 1, count)).loss;
  }
  for (const int64_t sequences : {1, 3, 20}) {
    const PassShape shape{.sequences = sequences, .length = 5};
    Evaluator evaluator(rig.runtime, plan_evaluation(*rig.device, rig.model, shape), shape);
    EXPECT_FALSE(evaluator.evaluate(tokens.span(), [] { return true; }));
    const Score score = evaluator.evaluate(tokens.span()).value();
    EXPECT_EQ(score.tokens, 47);
    EXPECT_NEAR(score.loss, total / 47, 1e-5);
    EXPECT_TRUE(refuses([&] { evaluator.evaluate(tokens.span().subspan(0, 1)); }, {"1 token", "at least 2"}));
  }
}

}  // namespace
}  // namespace whelp
