#include <gtest/gtest.h>

#include <cmath>
#include <optional>

#include "defined_models.h"
#include "io/files.h"
#include "support/bad_input.h"
#include "whelp/export.h"
#include "whelp/model.h"

namespace whelp::nn::testing {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using Parts = std::initializer_list<std::string_view>;

/// Before anything is written.
::testing::AssertionResult is_refused(std::shared_ptr<const Definition> definition, Parts parts,
                                      SettingValues settings = {}) {
  const TempFolder folder;
  auto result = refuses([&] { train(tiny_run(folder, "run", std::move(definition), std::move(settings))); }, parts);
  return fs::exists(folder / "run") ? ::testing::AssertionFailure() << "the run began" : result;
}

#define EXPECT_BODY_REFUSED(body, ...) \
  EXPECT_TRUE(                         \
      is_refused(around([]([[maybe_unused]] const Scope& root, const Value& x) { return body; }), {__VA_ARGS__}))

// A forgotten output head does not compile, and neither does a handle that holds nothing.
static_assert(!std::is_constructible_v<Logits, Value> && !std::is_constructible_v<Value, Logits>);
static_assert(!std::is_default_constructible_v<Value> && !std::is_constructible_v<Value, Table>);

TEST(DefinitionMistakes, Shapes) {
  EXPECT_BODY_REFUSED(x + linear(root / "up", x, 8), "sum after linear 'up'", "a width of 32 and a width of 8");
  EXPECT_BODY_REFUSED(x * reshape(x, 8), "product", "4 rows of 8");
  EXPECT_BODY_REFUSED(linear(root / "up", x, 8), "output_head", "width of 8, but the table one of 32");
  EXPECT_BODY_REFUSED(linear(root / "up", x, -1), "linear 'up'", "outputs must be from 1");
  EXPECT_BODY_REFUSED(reshape(x, 5), "reshape", "32 numbers", "rows of 5");
  EXPECT_BODY_REFUSED(reshape(x, 0), "rows of 0");
  EXPECT_BODY_REFUSED(reshape(x, 8), "output_head", "reshape them to a width of 32");
  EXPECT_BODY_REFUSED(dropout(reshape(x, 8), 0.1F), "dropout", "one row for each token");
}

TEST(DefinitionMistakes, Primitives) {
  EXPECT_BODY_REFUSED(reshape(x, 8) - row_mean(x), "subtract", "4 rows of 8 and a width of 1");
  EXPECT_BODY_REFUSED(elementwise("expo", {x}), "no function 'expo'");
  EXPECT_BODY_REFUSED(elementwise("exp", {x, x}), "exp takes 1 operand, not 2");
  EXPECT_BODY_REFUSED(x + elementwise("exp", {1}), "exp", "only numbers");
  EXPECT_BODY_REFUSED(elementwise("soft_cap", {x, x}), "cap must be a number");
  EXPECT_BODY_REFUSED(activation("exp", x), "no activation 'exp'", "relu2");
  EXPECT_BODY_REFUSED(gated_activation("silu", slice(x, 0, 5)), "5 has no two halves");
  EXPECT_BODY_REFUSED(slice(x, 30, 3), "32 has no 3 columns from column 30");
  EXPECT_BODY_REFUSED(split(x, {8, 8}).front(), "[8, 8] do not add up to 32");
  EXPECT_BODY_REFUSED(concat({x, reshape(x, 8)}), "as many rows");
  EXPECT_BODY_REFUSED(stacked_linear(root, x, {{"a", 16}, {"a", 16}}), "a twice");
  EXPECT_BODY_REFUSED(stacked_linear(root, stacked_linear(root, x, {{"a", 16}, {"b", 16}}), {{"b", 16}, {"c", 16}}),
                      "'b' has", "stack a:16 b:16");
}

TEST(DefinitionMistakes, RecurrentLayers) {
  EXPECT_BODY_REFUSED(causal_convolution(root / "c", x, {.taps = 5}), "causal_convolution 'c'", "from 2 to 4, not 5");
  EXPECT_BODY_REFUSED(causal_convolution(root / "c", reshape(x, 8)), "one row for each token");
  EXPECT_BODY_REFUSED(gated_delta_rule(root / "d", x, slice(x, 0, 2), slice(x, 0, 3)), "a and b", "2 and 3");
  EXPECT_BODY_REFUSED(gated_delta_rule(root / "d", x, slice(x, 0, 2), slice(x, 0, 2)), "32 does not divide");
  EXPECT_BODY_REFUSED(gated_delta_rule(root / "d", x, slice(x, 0, 3), slice(x, 0, 3), {2}), "key_heads (2)");
  EXPECT_BODY_REFUSED(gated_delta_rule(root / "d", x, row_sum(x), row_sum(x), {.key_size = 129}), "from 1 to 128");
  EXPECT_BODY_REFUSED(gated_rms_norm(root / "n", x, slice(x, 0, 8), 2), "the gate has a width of 8");
  EXPECT_BODY_REFUSED(gated_rms_norm(root / "n", x, x, 5), "among 5 heads");
}

TEST(DefinitionMistakes, Attention) {
  EXPECT_BODY_REFUSED(causal_attention(root, x, x, x, {.heads = 2, .rotary_frequencies = {1}}), "need 8", "not 1");
  EXPECT_BODY_REFUSED(causal_attention(root, x, x, x, {.window = -1}), "window must be 0 or more");
  EXPECT_BODY_REFUSED(causal_attention(root / "a", x, {.heads = 2}), "causal_attention 'a'", "32", "6 heads");
  EXPECT_BODY_REFUSED(causal_attention(root, x, {.heads = 0}), "heads must be from 1");
  EXPECT_BODY_REFUSED(causal_attention(root, x, {4, 3}), "multiple of the KV heads (3)");
  EXPECT_BODY_REFUSED(causal_attention(root, x, x, x, {2, 1}), "16 wide, not 32 and 32");
  EXPECT_BODY_REFUSED(causal_attention(root, x, x, x, {32}), "must be even");
  EXPECT_BODY_REFUSED(causal_attention(root, x, x, x, {2, 2, 0, -1}), "rotary_base must");
  EXPECT_BODY_REFUSED(causal_attention(root, linear(root / "a", x, 1800), {}), "size must be from 1 to 512, not 600");
}

TEST(DefinitionMistakes, Numbers) {
  EXPECT_BODY_REFUSED(x * NAN, "number must be finite");
  EXPECT_BODY_REFUSED(dropout(x, 1), "below 1, not 1");
  EXPECT_BODY_REFUSED(rms_norm(root / "norm", x, 0), "epsilon must be above 0");
  EXPECT_BODY_REFUSED(x + parameter(root / "p", 32, {0, -1}), "parameter 'p'", "deviation of -1");
  const auto endless = [](const Scope&, Value x) -> Value {
    for (;;) x = gelu(x);
  };
  EXPECT_TRUE(is_refused(around(endless), {"at most 65536 operations"}));
}

TEST(DefinitionMistakes, Names) {
  EXPECT_BODY_REFUSED(linear(root / "a", linear(root / "a", x, 8), 32), "'a'", "from 32 to 8", "from 8 to 32");
  EXPECT_BODY_REFUSED(linear(root / "words", x, 32), "'words' has a table", "a linear layer");
  EXPECT_BODY_REFUSED(rms_norm(root / "a.b", layer_norm(root / "a" / "b", x)), "'a.b' has layer_norm");
  EXPECT_BODY_REFUSED(linear(root, x, 32), "need a name");
  EXPECT_BODY_REFUSED(linear(root / "a\n", x, 32), "letters, digits");
  EXPECT_BODY_REFUSED(linear(root / std::string(300, 'a'), x, 32), "longer than 200 bytes");
  for (const char* type : {"gpt2", "llama", "qwen3", "bdh"})
    EXPECT_TRUE(is_refused(define(novel, type), {type, "built in"}));
  for (const char* type : {"", "My Model"}) EXPECT_TRUE(is_refused(define(novel, type), {"model_type must be"}));
}

TEST(DefinitionMistakes, WhatIsNotUsed) {
  EXPECT_BODY_REFUSED((static_cast<void>(linear(root / "spare", x, 8)), x), "linear 'spare'", "never reaches");
  EXPECT_BODY_REFUSED((static_cast<void>(dropout(x, 0.1F)), x), "dropout", "never reaches");
  const auto blind = [](const Scope& root, const Sizes& sizes) {
    return output_head(parameter(root / "p", 8), table(root / "head", sizes.vocabulary, 8));
  };
  EXPECT_TRUE(is_refused(define(blind), {"never looks at the tokens"}));
}

TEST(DefinitionMistakes, TablesOfTheWrongSize) {
  const auto sized = [](int64_t words, int64_t places, int64_t head) {
    return define([=](const Scope& root, const Sizes&) {
      const Value x = token_embedding(table(root / "words", words, 8));
      return output_head(x + position_embedding(table(root / "places", places, 8)), table(root / "head", head, 8));
    });
  };
  EXPECT_TRUE(is_refused(sized(4, 16, 5), {"token_embedding after table 'words'", "5 tokens", "has 4"}));
  EXPECT_TRUE(is_refused(sized(5, 15, 5), {"position_embedding", "16 positions", "has 15"}));
  EXPECT_TRUE(is_refused(sized(5, 16, 6), {"output_head after table 'head'", "5 tokens", "has 6"}));
}

TEST(DefinitionMistakes, HandlesThatAreKept) {
  std::optional<Value> value;
  EXPECT_TRUE(is_refused(around([&](const Scope&, const Value& x) { return x + (value ? *value : value.emplace(x)); }),
                         {"sum", "another call"}));
  EXPECT_TRUE(refuses([&] { static_cast<void>(gelu(*value)); }, {"gelu", "another call"}));
  std::optional<Logits> logits;
  const auto cached = [&](const Scope& root, const Sizes& sizes) {
    return logits ? *logits : logits.emplace(novel(root, sizes));
  };
  EXPECT_TRUE(is_refused(define(cached), {"logits of another call"}));
}

TEST(DefinitionMistakes, AnExceptionOfItsOwnReachesTheCaller) {
  const TempFolder folder;
  const auto throws = define([](const Scope&, const Sizes&) -> Logits { throw std::domain_error("my own"); });
  EXPECT_TRUE(refuses<std::domain_error>([&] { train(tiny_run(folder, "run", throws)); }, {"my own"}));
  train(tiny_run(folder, "run", define(novel)));
  EXPECT_TRUE(refuses<std::domain_error>([&] { Model(folder / "run", {"cpu"}, {.definition = throws}); }, {"my own"}));
}

TEST(DefinitionMistakes, SettingsOfOtherModels) {
  EXPECT_TRUE(is_refused(define(novel), {"architecture is 'llama'", "'defined:mine'"}, {{"architecture", "llama"s}}));
  EXPECT_TRUE(is_refused(define(novel), {"preset of GPT-2", "bdh-tiny"}, {{"model", "bdh-tiny"s}}));
  EXPECT_TRUE(is_refused(define(novel), {"key_heads is for Llama", "mine"}, {{"key_heads", 1}}));
  EXPECT_TRUE(is_refused(nullptr, {"'mine'", "whelp::Definition"}, {{"architecture", "defined:mine"s}}));
}

/// With 8 and 0.5 it is the definition of the stored model.
std::shared_ptr<const Definition> small(int64_t hidden = 8, float factor = 0.5F) {
  return around([=](const Scope& root, const Value& x) {
    const Value qkv = linear(root / "qkv", layer_norm(root / "norm", x), 3 * hidden);
    return x + linear(root / "out", gelu(causal_attention(root, qkv, {.heads = 2})), x.width()) * factor;
  });
}

TEST(DefinedFolder, ResumesOnlyWithItsDefinition) {
  const TempFolder folder;
  train(tiny_run(folder, "run", small()));
  train(tiny_run(folder, "built-in", nullptr));
  const auto resume = [&](const char* out, std::shared_ptr<const Definition> definition) {
    return [&folder, out, definition = std::move(definition)] {
      train({.out = folder / out, .resume = true, .definition = definition});
    };
  };
  EXPECT_TRUE(refuses(resume("run", nullptr), {"cannot resume", "'mine'", "whelp::Definition"}));
  EXPECT_TRUE(refuses(resume("run", define(novel, "other")), {"'defined:mine' in the run, not 'defined:other'"}));
  EXPECT_TRUE(refuses(resume("run", small(4)), {"cannot resume with another definition"}));
  EXPECT_TRUE(refuses(resume("run", small(8, 2)), {"cannot resume with another definition"}));
  EXPECT_TRUE(refuses(resume("built-in", small()), {"'gpt2' in the run"}));
  EXPECT_NO_THROW(resume("run", small())());
}

struct Widened final : Definition {
  explicit Widened(int64_t given) : hidden(given) {}
  [[nodiscard]] std::string model_type() const override { return "mine"; }
  [[nodiscard]] Hyperparameters hyperparameters() const override { return {{"hidden", hidden}, {"note", "a/b"s}}; }
  [[nodiscard]] Logits logits(const Scope& root, const Sizes& sizes) const override {
    return small(hidden)->logits(root, sizes);
  }

  int64_t hidden;
};

TEST(DefinedFolder, KeepsAndChecksHyperparameters) {
  const TempFolder folder;
  const auto widened = [](int64_t hidden) { return std::make_shared<Widened>(hidden); };
  train(tiny_run(folder, "run", widened(4)));
  const auto resume = [&](int64_t hidden) {
    train({.out = folder / "run", .resume = true, .definition = widened(hidden)});
  };
  const auto open = [&](int64_t hidden) { Model(folder / "run", {"cpu"}, {.definition = widened(hidden)}); };
  EXPECT_TRUE(refuses([&] { resume(6); }, {"began with 'hidden = 4, note = a/b'", "has 'hidden = 6"}));
  EXPECT_TRUE(refuses([&] { open(6); }, {"config.json", "'hidden' is 4 in the model, but 6"}));
  EXPECT_NO_THROW(resume(4));
  EXPECT_NO_THROW(open(4));
  // A model from before its definition declared any.
  train(tiny_run(folder, "plain", small(4)));
  EXPECT_NO_THROW(Model(folder / "plain", {"cpu"}, {.definition = widened(4)}));
}

fs::path stored(const char* name) { return fs::path(__FILE__).parent_path() / "../stored" / name; }

auto opening(const fs::path& path, std::shared_ptr<const Definition> definition) {
  return [path, definition = std::move(definition)] { Model(path, {"reference"}, {.definition = definition}); };
}

TEST(DefinedFolder, Version1Loads) {
  const TempFolder folder;
  Model model(stored("defined-v1"), {"reference"}, {.definition = small()});
  EXPECT_EQ(model.info().parameters, 5 * 8 + 2 * 8 + 9 * 24 + 9 * 8);
  // NumPy computes this from the stored tensors.
  EXPECT_NEAR(model.eval({.data = {folder.write("text.txt", "abacad\nab")}}).loss, 0.320635, 1e-5);
}

TEST(DefinedFolder, OpensOnlyWithItsDefinition) {
  const fs::path path = stored("defined-v1");
  EXPECT_TRUE(refuses(opening(path, nullptr), {"config.json", "\"mine\"", "whelp::Definition"}));
  EXPECT_TRUE(refuses(opening(path, define(novel, "other")), {"\"mine\"", "'other'"}));
  EXPECT_TRUE(refuses(opening(path, small(4)), {"other parameters", "'qkv.weight'"}));
  EXPECT_TRUE(refuses(opening(path, small(8, 2)), {"computes something else", "definition_checksum"}));
  EXPECT_TRUE(refuses(opening(stored("model-v1"), small()), {"\"gpt2\"", "leave the definition out"}));

  const TempFolder folder;
  EXPECT_TRUE(is_refused(nullptr, {"\"mine\"", "whelp::Definition"}, {{"model", path.string()}}));
  for (const char* format : {"hf", "gguf", "packed"}) {
    EXPECT_TRUE(refuses([&] { export_model(path, {format, folder / "out"}); }, {"\"mine\"", "whelp::Definition"}));
  }
  for (const auto& [format, cause] : {std::pair{"gguf", "llama.cpp cannot run"}, {"packed", "has no such form"}}) {
    const ExportOptions options{.format = format, .out = folder / "out", .definition = small()};
    EXPECT_TRUE(refuses([&] { export_model(path, options); }, {cause}));
  }
}

TEST(DefinedFolder, ChecksItsConfig) {
  const TempFolder folder;
  fs::copy(stored("defined-v1"), folder.path());
  const std::string config = read_file(folder / "config.json", 1 << 20);
  const auto with = [&](const std::string& old, const std::string& text, float factor = 0.5F) {
    folder.write("config.json", std::string(config).replace(config.find(old), old.size(), text));
    return opening(folder.path(), small(8, factor));
  };
  EXPECT_TRUE(refuses(with("\"whelp_definition\": 1", "\"whelp_definition\": 2"), {"version 2", "newer whelp"}));
  EXPECT_TRUE(refuses(with("hidden_size", "size"), {"config.json", "hidden_size is missing"}));
  EXPECT_TRUE(refuses(with("\"num_attention_heads\": 2", "\"num_attention_heads\": 0"), {"heads must be from 1"}));
  EXPECT_NO_THROW(with("definition_checksum", "old_checksum", 2)());
}

}  // namespace
}  // namespace whelp::nn::testing
