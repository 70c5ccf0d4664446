#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "support/temp_folder.h"
#include "whelp/definition.h"
#include "whelp/train.h"

// Definitions for the tests, written with the public headers alone.

namespace whelp::nn::testing {

using Describe = std::function<Logits(const Scope&, const Sizes&)>;

inline std::shared_ptr<const Definition> define(Describe describe, std::string type = "mine") {
  struct Described final : Definition {
    [[nodiscard]] std::string model_type() const override { return type; }
    [[nodiscard]] Logits logits(const Scope& root, const Sizes& sizes) const override { return describe(root, sizes); }

    Describe describe;
    std::string type;
  };
  auto definition = std::make_shared<Described>();
  definition->describe = std::move(describe);
  definition->type = std::move(type);
  return definition;
}

/// An embedding, `body`, and a head that shares the embedding's table.
inline std::shared_ptr<const Definition> around(std::function<Value(const Scope&, const Value&)> body) {
  return define([body = std::move(body)](const Scope& root, const Sizes& sizes) {
    const Table words = table(root / "words", sizes.vocabulary, sizes.width);
    return output_head(body(root, token_embedding(words)), words);
  });
}

/// Uses all that no built-in model does: one block for every layer, one matrix on two inputs, learned vectors,
/// products, and a linear layer for each head.
inline Logits novel(const Scope& root, const Sizes& sizes) {
  const Table words = table(root / "words", sizes.vocabulary, sizes.width);
  const int64_t head_size = sizes.width / sizes.heads;
  Value x = token_embedding(words) * 4 + parameter(root / "offset", sizes.width);
  for (int layer = 0; layer < sizes.layers; ++layer) {
    const Scope scope = root / "block";
    const Value normed = rms_norm(scope / "norm", x);
    const Value heads = reshape(linear(scope / "queries", normed, sizes.width), head_size);
    const Value queries =
        reshape(linear(scope / "each_head", layer_norm(scope / "head_norm", heads), head_size), sizes.width);
    const Value keys = linear(scope / "keys", normed, head_size, {.bias = false});
    const Value values = linear(scope / "values", normed, head_size);
    const Value mixed = causal_attention(scope, queries, keys, values, {sizes.heads, 1, sizes.dropout, 100});
    const Value gate = linear(scope / "gate", normed, sizes.width);
    const Value gated = silu_gate(gate, linear(scope / "gate", mixed, sizes.width)) + mixed;
    x = landmark(x + dropout(gated, sizes.dropout) * parameter(scope / "gain", sizes.width, {.mean = 1}));
  }
  return output_head(rms_norm(root / "norm", x), words);
}

/// Uses the primitives, broadcasting and every option of attention. tests/python/test_nn.py has its twin.
inline Logits formulas(const Scope& root, const Sizes& sizes) {
  const Table words = table(root / "words", sizes.vocabulary, sizes.width, 0.5F);
  Value x = token_embedding(words);
  const Value centered = x - row_mean(x);
  const Value scale = elementwise("rsqrt", {row_sum(elementwise("pow", {centered, 2})) / 32 + 0.1});
  x = centered * scale * (1 + parameter(root / "gain", 32, {.deviation = 0.1F}));
  const Value qkv = stacked_linear(root / "attn", x, {{"q", 32}, {"k", 16}, {"v", 16}}, {.deviation = 0.3F});
  x = x + causal_attention(root / "attn", qkv,
                           {.heads = 2, .key_heads = 1, .rotary_base = 100, .window = 5, .qk_norm = true});
  const Value up = linear(root / "up", rms_norm(x), 64, {.deviation = 0.3F, .transposed = true});
  const std::vector<Value> parts = split(gated_activation("gelu", up), {8, 8, 16});
  const Value heads = softmax(reshape(parts[2], 4) * parameter(root / "sharpness", 4, {.mean = 2}));
  const Value folded = elementwise("where", {elementwise("greater", {parts[0], 0.1}), parts[0], -parts[0]});
  const Value leaky = elementwise("leaky_relu", {slice(x, 4, 8), 0.25});
  return output_head(concat({folded, reshape(heads, 16), leaky}) + activation("tanh", row_max(x)), words);
}
/// In a tiny_run. Users' folders hold such sums, so it may never change.
constexpr const char* kFormulasChecksum = "8bf150ed";

/// What follows "a" depends on the letter before it.
inline TrainOptions tiny_run(const TempFolder& folder, const std::string& out,
                             std::shared_ptr<const Definition> definition, SettingValues settings = {}) {
  std::string text;
  for (int i = 0; i < 30; ++i) text += "abacad\n";
  settings.merge(SettingValues{{"device", std::string("cpu")},
                               {"precision", std::string("f32")},
                               {"deterministic", true},
                               {"layers", 2},
                               {"heads", 2},
                               {"width", 32},
                               {"context", 16},
                               {"batch_size", 2},
                               {"steps", 4},
                               {"lr", 0.01},
                               {"schedule", std::string("constant")},
                               {"warmup", 0},
                               {"sample_every", 0}});
  return {.data = {folder.write("text.txt", text)},
          .out = folder / out,
          .settings = std::move(settings),
          .definition = std::move(definition)};
}

inline std::vector<double> losses_of(const TrainOptions& options) {
  std::vector<double> losses;
  train(options, {.on_step = [&](const TrainProgress& progress) { losses.push_back(progress.loss); }});
  return losses;
}

}  // namespace whelp::nn::testing
