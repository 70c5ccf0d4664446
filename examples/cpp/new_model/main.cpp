// Defines an architecture that whelp does not have, teaches it to count, and lets it go on.
//
//     new_model [DEVICE]
//
// It writes counting.txt and the run's folder, counting-run, where it is started.

#include <whelp/definition.h>
#include <whelp/model.h>
#include <whelp/train.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <memory>
#include <string>

namespace {

using namespace whelp::nn;

/// A looped transformer: every layer is the same block, since each has the same scope.
class Looped final : public whelp::Definition {
 public:
  [[nodiscard]] std::string model_type() const override { return "looped"; }

  [[nodiscard]] whelp::Hyperparameters hyperparameters() const override {
    return {{"expansion", expansion}, {"activation", activation}};
  }

  [[nodiscard]] Logits logits(const Scope& root, const Sizes& sizes) const override {
    const Table words = table(root / "words", sizes.vocabulary, sizes.width);
    Value x = token_embedding(words);
    for (int layer = 0; layer < sizes.layers; ++layer) x = checkpoint(block(root / "block", x, sizes));
    return output_head(rms_norm(root / "norm", x), words);
  }

  int64_t expansion = 2;
  std::string activation = "gelu_tanh";

 private:
  /// Attention and a gated MLP side by side, which read one norm.
  [[nodiscard]] Value block(const Scope& scope, const Value& x, const Sizes& sizes) const {
    const Value normed = rms_norm(scope / "norm", x);

    const int64_t head_size = sizes.width / sizes.heads;
    const Value qkv =
        stacked_linear(scope, normed, {{"queries", sizes.width}, {"keys", head_size}, {"values", head_size}});
    const Value mixed = causal_attention(scope, qkv, {.heads = sizes.heads, .key_heads = 1, .rotary_base = 10000});

    const int64_t intermediate = expansion * sizes.width;
    const Value hidden =
        gated_activation(activation, stacked_linear(scope, normed, {{"gate", intermediate}, {"up", intermediate}}));
    const Value change = linear(scope / "out", mixed, sizes.width) + linear(scope / "down", hidden, sizes.width);
    return x + dropout(change, sizes.dropout);
  }
};

void write_text(const std::filesystem::path& path) {
  std::ofstream file(path);
  for (int line = 0; line < 200; ++line) file << "one two three four five six seven eight nine ten\n";
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string device = argc > 1 ? argv[1] : "auto";
  const auto definition = std::make_shared<Looped>();

  write_text("counting.txt");
  const whelp::TrainResult result = whelp::train({.data = {"counting.txt"},
                                                  .out = "counting-run",
                                                  .settings = {{"device", device},
                                                               {"layers", 2},
                                                               {"heads", 2},
                                                               {"width", 32},
                                                               {"context", 32},
                                                               {"batch_size", 4},
                                                               {"steps", 150},
                                                               {"lr", 0.01},
                                                               {"warmup", 10},
                                                               {"eval_every", 50},
                                                               {"sample_every", 0}},
                                                  .resume = true,
                                                  .definition = definition},
                                                 {.on_validation = [](const whelp::Validation& validation) {
                                                   std::cout << "step " << validation.step << ": loss "
                                                             << validation.loss << '\n';
                                                 }});

  whelp::Model model("counting-run", {.device = device}, {.definition = definition});
  const std::string prompt = "one two ";
  const std::string text = model.generate({.prompt = prompt, .max_tokens = 19, .temperature = 0}).text;
  std::cout << model.info().parameters << " parameters on " << model.info().device << ", best loss "
            << result.best_val_loss << '\n'
            << prompt << text << '\n';
  return text == "three four five six" ? 0 : 1;
} catch (const whelp::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
