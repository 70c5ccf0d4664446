#include "whelp/definition.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "defined_models.h"
#include "io/files.h"
#include "on_every_device.h"
#include "whelp/export.h"
#include "whelp/model.h"

namespace whelp::nn::testing {
namespace {

using namespace std::string_literals;
using whelp::testing::relative_error;

constexpr int64_t kMostBytes = 1 << 20;

Logits gpt2(const Scope& root, const Sizes& sizes) {
  const LinearOptions residual{.deviation = 0.02F / std::sqrt(2 * static_cast<float>(sizes.layers))};
  const Scope model = root / "transformer";
  const Table tokens = table(model / "wte", sizes.vocabulary, sizes.width);
  const Table positions = table(model / "wpe", sizes.context, sizes.width);
  const Value words = token_embedding(tokens);
  Value x = landmark(dropout(words + position_embedding(positions), sizes.dropout));
  for (int layer = 0; layer < sizes.layers; ++layer) {
    const Scope scope = model / "h" / layer;
    const Value qkv = linear(scope / "attn.c_attn", layer_norm(scope / "ln_1", x), 3 * sizes.width);
    const Value mixed = causal_attention(scope / "attn", qkv, {.heads = sizes.heads, .dropout = sizes.dropout});
    x = x + dropout(linear(scope / "attn.c_proj", mixed, sizes.width, residual), sizes.dropout);
    const Value hidden = gelu(linear(scope / "mlp.c_fc", layer_norm(scope / "ln_2", x), 4 * sizes.width));
    x = landmark(x + dropout(linear(scope / "mlp.c_proj", hidden, sizes.width, residual), sizes.dropout));
  }
  return output_head(layer_norm(model / "ln_f", x), tokens);
}

/// A tangle of operations that no one would design, in which any value may be read any number of times.
Logits tangle(uint64_t seed, const Scope& root, const Sizes& sizes) {
  Random random(seed);
  const int64_t width = sizes.width;
  const Table words = table(root / "words", sizes.vocabulary, width, 0.5F);
  std::vector values{token_embedding(words)};
  for (int step = 0; step < 16; ++step) {
    const Value x = values.back();
    const Value other = values[random.below(std::ssize(values))];
    const Scope scope = root / random.below(2);
    const auto next = [&] {
      switch (random.below(18)) {
        case 0: return x + other;
        case 1: return other + dropout(x, 0.1F);
        case 2: return x * other;
        case 3: return silu_gate(other, x);
        case 4: return gelu(x);
        case 5: return checkpoint(x * 0.5F);
        case 6: return layer_norm(scope / "norm", x);
        case 7: return reshape(rms_norm(scope / "halves", reshape(x, width / 2)), width);
        case 8: return parameter(scope / "vector", width, {.deviation = 0.5F}) + x;
        case 9: return causal_attention(scope, x, other, x, {.heads = 2}) + x;
        case 10: return activation("relu2", x) - row_mean(other);
        case 11: return concat({slice(x, 0, width / 2), split(other, {width / 2, width / 2})[1]});
        case 12: return softmax(x) / (2 + activation("tanh", row_max(other)));
        case 13: return gated_activation("silu", concat({other, x}));
        default: return linear(scope / "linear", x, width, {.deviation = 0.2F});
      }
    };
    values.push_back(next());
  }
  return output_head(values.back(), words);
}

/// Of a prompt's continuation, decoded from the cache, in nats a token; and the same text scored in one pass.
std::pair<double, double> cached_and_uncached_loss(Model& model, const TempFolder& folder) {
  const Generation generation =
      model.generate({.prompt = "a", .max_tokens = 12, .temperature = 2, .seed = 0, .alternatives = 0});
  double loss = 0;
  for (const ScoredToken& token : generation.scores) loss -= token.log_probability / 12;
  return {loss, model.eval({.data = {folder.write("own.txt", "a" + generation.text)}}).loss};
}

class Defined : public whelp::testing::OnEveryDevice {
 protected:
  [[nodiscard]] TrainOptions run(const std::string& out, std::shared_ptr<const Definition> definition,
                                 SettingValues settings = {}) const {
    settings.merge(SettingValues{{"device", GetParam().device}, {"portable", GetParam().options.portable}});
    return tiny_run(folder, out, std::move(definition), std::move(settings));
  }
  [[nodiscard]] Model load(const std::string& out, const ModelOptions& options) const {
    return Model(folder / out,
                 {.device = GetParam().device, .precision = "f32", .portable = GetParam().options.portable}, options);
  }
  [[nodiscard]] std::string bytes_of(const std::string& file) const { return read_file(folder / file, kMostBytes); }

  TempFolder folder;
};

TEST_P(Defined, Gpt2HasTheLossesOfTheBuiltInOne) {
  const SettingValues settings{{"dropout", 0.1}};
  const std::vector<double> losses = losses_of(run("defined", define(gpt2), settings));
  ASSERT_EQ(losses.size(), 4);
  EXPECT_EQ(losses, losses_of(run("built-in", nullptr, settings)));
  EXPECT_EQ(bytes_of("defined/model.safetensors"), bytes_of("built-in/model.safetensors"));
}

TEST_P(Defined, LearnsAndRuns) {
  const auto definition = define(novel);
  std::string sample;
  const TrainResult result = train(
      run("run", definition, {{"steps", 80}, {"sample_every", 80}, {"sample_tokens", 3}, {"sample_prompt", "ab"s}}),
      {.on_sample = [&](int64_t, std::string_view text) { sample = text; }});
  EXPECT_LT(result.best_val_loss, 0.2);
  EXPECT_EQ(sample.size(), 5);

  for (const char* quant : {"", "int8"}) {
    Model model = load("run", {.quant = quant, .batch_size = 2, .definition = definition});
    EXPECT_EQ(model.info().architecture, "mine");
    GenerationStream beside = model.stream({.prompt = "cad", .max_tokens = 8, .temperature = 0});
    EXPECT_EQ(model.generate({.prompt = "ab", .max_tokens = 9, .temperature = 0}).text, "acad\nabac") << quant;
    while (beside.next()) continue;
    EXPECT_EQ(beside.so_far().text, "\nabacad\n") << quant;
  }

  Model model = load("run", {.definition = definition});
  const auto [cached, uncached] = cached_and_uncached_loss(model, folder);
  EXPECT_NEAR(cached, uncached, 1e-4);
  ASSERT_EQ(model.info().layers, 2);
  const Trace trace = model.trace(model.encode({.prompt = "aba"}), 1);
  ASSERT_EQ(trace.attention.size(), 2 * 3 * 3);
  EXPECT_NEAR(std::reduce(trace.attention.begin(), trace.attention.end()), 2 * 3, 1e-5);
}

TEST_P(Defined, ResumesToTheSameBytes) {
  const SettingValues settings{{"dropout", 0.1}, {"keep", "last"s}};
  train(run("whole", define(novel), settings));
  TrainOptions parts = run("parts", define(novel), settings);
  parts.resume = true;
  for (const int steps : {2, 4}) {
    parts.settings["steps"] = steps;
    train(parts);
  }
  EXPECT_EQ(bytes_of("parts/model.safetensors"), bytes_of("whole/model.safetensors"));
}

TEST_P(Defined, TrainsAlikeInEveryPrecisionAndWayOfSavingMemory) {
  const std::vector<double> plain = losses_of(run("plain", define(novel)));
  EXPECT_EQ(losses_of(run("recomputed", define(novel), {{"recompute", true}})), plain);
  EXPECT_LT(relative_error(losses_of(run("cut", define(novel), {{"batch_size", 1}, {"grad_accum", 2}})), plain), 1e-4);
  for (const std::string precision : {"bf16", "f16", "fp8"}) {
    const TrainOptions options = run(precision, define(novel), {{"precision", precision}, {"loss_scale", 128}});
    if (refuses([&] { plan_training(run("built-in", nullptr, options.settings)); }, {precision})) continue;
    EXPECT_LT(relative_error(losses_of(options), plain), precision == "fp8" ? 0.05 : 0.02) << precision;
  }
}

TEST_P(Defined, FormulasFollowTheReferenceAndDecodeAlike) {
  const auto definition = define(formulas);
  const std::vector<double> losses = losses_of(run("run", definition, {{"optimizer", "sgd"s}}));
  EXPECT_NE(bytes_of("run/config.json").find(kFormulasChecksum), std::string::npos);
  EXPECT_LT(
      relative_error(losses, losses_of(run("oracle", definition, {{"optimizer", "sgd"s}, {"device", "reference"s}}))),
      1e-4);
  Model model = load("run", {.definition = definition});
  const auto [cached, uncached] = cached_and_uncached_loss(model, folder);
  EXPECT_NEAR(cached, uncached, 1e-4);

  const TrainOptions halved = run("bf16", definition, {{"optimizer", "sgd"s}, {"precision", "bf16"s}});
  if (refuses([&] { plan_training(run("built-in", nullptr, halved.settings)); }, {"bf16"})) return;
  EXPECT_LT(relative_error(losses_of(halved), losses), 0.02);
}

TEST_P(Defined, AnyTangleOfOperationsFollowsTheReference) {
  if (is("reference")) GTEST_SKIP() << "it is the oracle";
  for (uint64_t seed = 0; seed < (is("webgpu") ? 2 : 24); ++seed) {
    SCOPED_TRACE(seed);
    const auto definition = define([seed](const Scope& root, const Sizes& sizes) { return tangle(seed, root, sizes); });
    const std::string out = std::to_string(seed);
    SettingValues settings{{"optimizer", "sgd"s}, {"width", 8}, {"grad_accum", 2}, {"recompute", seed % 2 == 0}};
    const std::vector<double> losses = losses_of(run(out, definition, settings));
    settings["device"] = "reference"s;
    EXPECT_LT(relative_error(losses, losses_of(run(out + "-reference", definition, settings))), 1e-4);
    Model model = load(out, {.definition = definition});
    const auto [cached, uncached] = cached_and_uncached_loss(model, folder);
    EXPECT_NEAR(cached, uncached, 1e-4);
  }
}

WHELP_RUN_ON_EVERY_DEVICE(Defined);

TEST(DefinedRun, KeepsTheChecksumThatTheFirstReleaseStored) {
  const TempFolder folder;
  train(tiny_run(folder, "run", define(novel)));
  EXPECT_NE(read_file(folder / "run/config.json", kMostBytes).find("423ea467"), std::string::npos);
}

TEST(DefinedRun, LearnsWithEveryOptimizer) {
  const TempFolder folder;
  const auto without_matrices = around([](const Scope& root, const Value& x) { return layer_norm(root / "norm", x); });
  for (const std::string optimizer : {"adamw", "sgd", "adagrad", "lamb", "muon"}) {
    for (const auto& [name, definition] : {std::pair{"novel", define(novel)}, {"bare", without_matrices}}) {
      const std::vector<double> losses =
          losses_of(tiny_run(folder, optimizer + name, definition, {{"optimizer", optimizer}, {"steps", 30}}));
      EXPECT_LT(losses.back(), losses.front()) << optimizer << ' ' << name;
    }
  }
  EXPECT_EQ(
      Model(folder / "adamwbare", {"cpu"}, {.definition = without_matrices}).generate({.max_tokens = 3}).ids.size(), 3);
}

TEST(DefinedRun, PackedRowsDoNotSeeEachOther) {
  const TempFolder folder;
  std::string rows;
  for (int i = 0; i < 40; ++i) rows += R"({"text": ")" + "abacad"s.substr(i % 4) + "\"}\n";
  TrainOptions options = tiny_run(folder, "run", define(novel), {{"steps", 20}});
  options.data = {folder.write("rows.jsonl", rows)};
  options.settings["val"] = folder.write("val.jsonl", rows).string();
  const double packed = train(options).best_val_loss;
  Model model(options.out, {"cpu", "f32"}, {.definition = options.definition});
  EXPECT_NEAR(model.eval({.data = options.data}).loss, packed, 1e-4);
}

TEST(DefinedRun, IsFineTunedWholeOrWithLora) {
  const TempFolder folder;
  const auto definition = define(novel);
  const std::string held_out = folder.write("held-out.txt", "abacad\nabacad\naba").string();
  const double before = train(tiny_run(folder, "base", definition, {{"val", held_out}})).best_val_loss;
  for (const int rank : {0, 4}) {
    TrainOptions options =
        tiny_run(folder, "tuned" + std::to_string(rank), definition,
                 {{"model", (folder / "base").string()}, {"val", held_out}, {"lora", rank}, {"steps", 10}});
    train(options);
    options.resume = true;
    options.settings["steps"] = 30;
    const double after = train(options).best_val_loss;
    // LoRA leaves the head as small as it began, which bounds the logits.
    EXPECT_LT(after, before * (rank == 0 ? 0.5 : 0.9)) << rank;
    Model model(options.out, {"cpu", "f32"}, {.definition = definition});
    EXPECT_NEAR(model.eval({.data = {held_out}}).loss, after, 1e-4) << rank;

    const ExportOptions merging{.format = "hf", .out = folder / "merged", .force = true, .definition = definition};
    Model merged(export_model(options.out, merging).path, {"cpu", "f32"}, {.definition = definition});
    EXPECT_EQ(merged.info().parameters == model.info().parameters, rank == 0);
    EXPECT_NEAR(merged.eval({.data = {held_out}}).loss, after, 1e-4) << rank;
  }
}

}  // namespace
}  // namespace whelp::nn::testing
