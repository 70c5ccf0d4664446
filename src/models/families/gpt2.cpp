// GPT-2 (Radford et al., 2019): learned positions, LayerNorm, and matrices that are stored as [inputs, outputs].

#include <cmath>

#include "core/error.h"
#include "graph/ops.h"
#include "io/messages.h"
#include "models/config_reader.h"
#include "models/config_values.h"
#include "models/family.h"
#include "models/gguf_keys.h"
#include "nn/activations.h"

namespace whelp::family {
namespace {

constexpr float kDeviation = 0.02F;
constexpr float kDefaultDropout = 0.1F;

struct Config : nn::Sizes {
  std::string activation;
  float norm_epsilon = 0;
  bool tied = true;
};

nn::Value block(const nn::Scope& scope, nn::Value x, const Config& config) {
  // The two projections into the residual stream start smaller, so that its variance does not grow with depth.
  const nn::LinearOptions residual{.deviation = kDeviation / std::sqrt(2 * static_cast<float>(config.layers))};
  const auto norm = [&](std::string_view name) { return nn::layer_norm(scope / name, x, config.norm_epsilon); };

  const nn::Value qkv = nn::linear(scope / "attn.c_attn", norm("ln_1"), 3 * config.width);
  const nn::Value mixed = nn::causal_attention(scope / "attn", qkv, {.heads = config.heads, .dropout = config.dropout});
  const nn::Value attended = nn::linear(scope / "attn.c_proj", mixed, config.width, residual);
  x = x + nn::named(scope / "attn", nn::dropout(attended, config.dropout));

  const nn::Value up = nn::linear(scope / "mlp.c_fc", norm("ln_2"), 4 * config.width);
  const nn::Value down =
      nn::linear(scope / "mlp.c_proj", nn::activation(config.activation, up), config.width, residual);
  return x + nn::named(scope / "mlp", nn::dropout(down, config.dropout));
}

nn::Logits logits(const nn::Scope& root, const Config& config) {
  const nn::Scope scope = root / "transformer";
  const nn::Table tokens = nn::table(scope / "wte", config.vocabulary, config.width);
  const nn::Table positions = nn::table(scope / "wpe", config.context, config.width);

  nn::Value x = nn::token_embedding(tokens);
  x = nn::checkpoint(nn::dropout(x + nn::position_embedding(positions), config.dropout));
  for (int layer = 0; layer < config.layers; ++layer) {
    const nn::Scope own = scope / "h" / layer;
    x = nn::checkpoint(nn::named(own, block(own, x, config)));
  }
  x = nn::layer_norm(scope / "ln_f", x, config.norm_epsilon);
  return nn::output_head(x, config.tied ? tokens : nn::table(root / "lm_head", config.vocabulary, config.width));
}

GgufLayout gguf(const Config& config) {
  if (find_activation(config.activation) != find_activation("gelu_new")) {
    refuse_gguf("gpt2", "the activation " + config.activation);
  }
  GgufLayout layout("gpt2", config, 4 * config.width);
  layout.metadata.emplace_back("attention.layer_norm_epsilon", config.norm_epsilon);
  layout.modules = {{"transformer.wte", {"token_embd"}},
                    {"transformer.wpe", {"position_embd"}},
                    {"transformer.h.{}.ln_1", {"blk.{}.attn_norm"}},
                    {"transformer.h.{}.attn.c_attn", {"blk.{}.attn_qkv"}},
                    {"transformer.h.{}.attn.c_proj", {"blk.{}.attn_output"}},
                    {"transformer.h.{}.ln_2", {"blk.{}.ffn_norm"}},
                    {"transformer.h.{}.mlp.c_fc", {"blk.{}.ffn_up"}},
                    {"transformer.h.{}.mlp.c_proj", {"blk.{}.ffn_down"}},
                    {"transformer.ln_f", {"output_norm"}},
                    {"lm_head", {"output"}}};
  return layout;
}

nlohmann::json from_gguf(GgufKeys& keys) {
  return {{"vocab_size", keys.vocabulary()},
          {"n_positions", keys.size("context_length")},
          {"n_layer", keys.size("block_count")},
          {"n_head", keys.size("attention.head_count")},
          {"n_embd", keys.size("embedding_length")},
          {"layer_norm_epsilon", keys.number("attention.layer_norm_epsilon")},
          {"tie_word_embeddings", !keys.has_tensor("output.weight")},
          {"resid_pdrop", 0},
          {"embd_pdrop", 0},
          {"attn_pdrop", 0}};
}

void check_config(const Config& config) {
  check_sizes(config, config.width);
  if (config.width % config.heads != 0) {
    refuse("the hidden size, {}, must be a multiple of the number of heads, {}", config.width, config.heads);
  }
  if (config.width / config.heads > op::Attention::kMaxHeadSize) {
    refuse("a head's size may be at most {}, but the hidden size over the heads is {} / {} = {}; use more heads",
           op::Attention::kMaxHeadSize, config.width, config.heads, config.width / config.heads);
  }
  check_epsilon(config.norm_epsilon);
}

void refuse_the_unsupported(const ConfigReader& file, const Config& config) {
  file.expect("n_inner", {4 * config.width, nullptr});
  file.expect("scale_attn_weights", {true});
  file.expect("scale_attn_by_inverse_layer_idx", {false});
  file.expect("add_cross_attention", {false});
  file.expect("is_causal", {true, nullptr});
  for (const char* key : {"pruned_heads", "quantization_config", "auto_map"}) {
    file.expect(key, {nullptr, nlohmann::json::object()});
  }
  // transformers lets these other names override the sizes.
  file.expect("hidden_size", {config.width});
  file.expect("max_position_embeddings", {config.context});
  file.expect("num_attention_heads", {config.heads});
  file.expect("num_hidden_layers", {config.layers});
}

ModelSpec read(ConfigReader& file) {
  const Config config{{.vocabulary = file.size("vocab_size", 50257, "vocabulary"),
                       .context = file.size("n_positions", 1024, "context"),
                       .layers = file.size("n_layer", 12, "layers"),
                       .heads = file.size("n_head", 12, "heads"),
                       .width = file.size("n_embd", 768, "width"),
                       .dropout = file.fraction("resid_pdrop", kDefaultDropout, "dropout")},
                      file.activation("activation_function", "gelu_new"),
                      file.fraction("layer_norm_epsilon", 1e-5F),
                      file.flag("tie_word_embeddings", true)};
  check_config(config);
  for (const char* key : {"embd_pdrop", "attn_pdrop"}) {
    if (const float rate = file.fraction(key, kDefaultDropout); rate != config.dropout) {
      notify(file.on_notice(), "the model's {} is {}, but whelp trains with one dropout rate: resid_pdrop, which is {}",
             key, rate, config.dropout);
    }
    file.write(key, shortest(config.dropout));
  }
  refuse_the_unsupported(file, config);
  const nn::Sizes& sizes = config;
  return {sizes, [=](const nn::Scope& root) { return logits(root, config); }, [=] { return gguf(config); }};
}

void check_settings(const SettingValues& run, bool from_scratch) {
  if (from_scratch) check_multiple(run, "width", "heads");
}

}  // namespace

Family gpt2() {
  return {.model_type = "gpt2",
          .title = "GPT-2",
          .class_name = "GPT2LMHeadModel",
          .tokenizer_class = "GPT2Tokenizer",
          .read = read,
          .from_gguf = {"gpt2", from_gguf},
          .is_default = true,
          .presets = {"gpt2-tiny", "gpt2-char", {{"gpt2-124m", "openai-community/gpt2"}}},
          .check_settings = check_settings};
}

}  // namespace whelp::family
