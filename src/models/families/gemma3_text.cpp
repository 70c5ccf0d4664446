// Gemma 3's text models: an RMSNorm on both sides of each branch and on queries and keys, each scaling by 1 + weight,
// and a sliding window with a RoPE of its own in most layers.

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "models/families/shared/layer_types.h"
#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

constexpr const char* kActivation = "gelu_pytorch_tanh";
constexpr int kUsualPeriod = 6;

nn::Value block(const nn::Scope& scope, nn::Value x, const TransformerConfig& config, int layer) {
  const auto norm = [&](std::string_view name, const nn::Value& y) { return config_norm(scope / name, y, config); };
  const nn::Value attended =
      self_attention(scope / "self_attn", norm("input_layernorm", x), config, attention_options(config, layer));
  x = x + norm("post_attention_layernorm", attended);
  const nn::Value transformed = gated_mlp(scope / "mlp", norm("pre_feedforward_layernorm", x), config);
  return x + norm("post_feedforward_layernorm", transformed);
}

/// The last layer of each period has full attention.
bool slides(int layer, int64_t period) { return (layer + 1) % period != 0; }

double scale_for(int64_t query_scalar) { return 1 / std::sqrt(static_cast<double>(query_scalar)); }

void add_gguf_windows(GgufLayout& layout, const TransformerConfig& config) {
  const int64_t period = std::ranges::find(config.windows, 0) - config.windows.begin() + 1;
  for (int layer = 0; layer < config.layers; ++layer) {
    if ((config.windows[layer] != 0) != slides(layer, period)) refuse_gguf("gemma3", "layer_types that do not repeat");
  }
  if (period == 1) return;
  const Rope rope = config.sliding_rope.value_or(config.rope);
  layout.metadata.insert(layout.metadata.end(), {{"attention.sliding_window", config.windows.front()},
                                                 {"attention.sliding_window_pattern", period},
                                                 {"rope.freq_base_swa", static_cast<float>(rope.theta)}});
}

/// llama.cpp has no key for it, and tells the 27B, which has another, by its layers.
int64_t gguf_query_scalar(int layers, int64_t width, int heads, int64_t head_size) {
  constexpr int kLayersOf27B = 62;
  return layers == kLayersOf27B ? width / std::max(heads, 1) : head_size;
}

GgufLayout gguf(const TransformerConfig& config) {
  const int64_t query_scalar = gguf_query_scalar(config.layers, config.width, config.heads, config.head_size);
  if (config.attention_scale != scale_for(query_scalar)) {
    refuse_gguf("gemma3", fmt::format("a query_pre_attn_scalar other than {}", query_scalar));
  }
  // It would apply YaRN's blend and factor to the sliding layers too.
  if (std::holds_alternative<Rope::Yarn>(config.rope.scaling)) refuse_gguf("gemma3", "YaRN");
  GgufLayout layout =
      transformer_gguf("gemma3", config, {.any_head_size = true, .windows = true, .activation = kActivation});
  add_gguf_windows(layout, config);
  if (config.soft_cap != 0) layout.metadata.emplace_back("final_logit_softcapping", config.soft_cap);
  layout.modules["model.layers.{}.post_attention_layernorm"] = {"blk.{}.post_attention_norm"};
  layout.modules["model.layers.{}.pre_feedforward_layernorm"] = {"blk.{}.ffn_norm"};
  layout.modules["model.layers.{}.post_feedforward_layernorm"] = {"blk.{}.post_ffw_norm"};
  for (auto& [name, module] : layout.modules) {
    if (name.ends_with("norm")) module.offset = config.norm_offset;
  }
  return layout;
}

nlohmann::json from_gguf(GgufKeys& keys) {
  nlohmann::json config = transformer_from_gguf(keys);
  config["query_pre_attn_scalar"] = gguf_query_scalar(keys.size("block_count"), keys.size("embedding_length"),
                                                      keys.size("attention.head_count"), config["head_dim"]);
  config["rope_local_base_freq"] = keys.number(keys.take("rope.freq_base_swa"), 1e4);
  if (const double cap = keys.number("final_logit_softcapping", 0); cap != 0) config["final_logit_softcapping"] = cap;
  const char* pattern = keys.take("attention.sliding_window_pattern");
  const int window = keys.size(keys.take("attention.sliding_window"), 0);
  config["sliding_window_pattern"] = window == 0 ? 1 : keys.size(pattern, kUsualPeriod);
  if (window == 0) return config;
  config["sliding_window"] = window;
  if (keys.at(pattern).is_array()) {
    config["layer_types"] = layer_types_where(keys.by_layer(pattern), 1, "sliding_attention");
  }
  return config;
}

ModelSpec read(ConfigReader& file) {
  TransformerConfig config = read_transformer(file, {.vocabulary = 262208,
                                                     .context = 131072,
                                                     .layers = 26,
                                                     .heads = 8,
                                                     .kv_heads = 4,
                                                     .hidden_size = 2304,
                                                     .intermediate_size = 9216,
                                                     .head_size = 256,
                                                     .rope_theta = 1e6,
                                                     .tied = true,
                                                     .activation = kActivation,
                                                     .activation_key = "hidden_activation",
                                                     .sliding_rope_theta = 1e4});
  config.qkv_bias = config.output_bias = file.flag("attention_bias", false);
  config.qk_norm = true;
  config.norm_offset = 1;
  config.embedding_scale = std::sqrt(static_cast<double>(config.width));
  config.attention_scale =
      scale_for(file.positive_size("query_pre_attn_scalar", file.from_scratch() ? config.head_size : 256));
  config.soft_cap = read_soft_cap(file);
  const int period = file.positive_size("sliding_window_pattern", kUsualPeriod);
  config.windows = read_windows(file, config.layers, file.positive_size("sliding_window", 4096),
                                [&](int layer) { return slides(layer, period); });
  file.expect("attn_logit_softcapping", {nullptr});
  file.expect("use_bidirectional_attention", {false, nullptr});
  // For a tokenizer with no padding token. Without the key, transformers would pad with token 0, and not train it.
  file.write("pad_token_id", nullptr);
  return transformer_model(config, block, gguf);
}

}  // namespace

Family gemma3_text() {
  Family family = transformer_family("gemma3_text", "Gemma 3", "Gemma3ForCausalLM", read, {"gemma3", from_gguf});
  family.multimodal = Multimodal{.model_type = "gemma3",
                                 .towers = {"vision_tower", "multi_modal_projector"},
                                 .nests_head = true,
                                 .ignored_keys = {"final_logit_softcapping"}};
  family.overflows_f16 = true;
  return family;
}

}  // namespace whelp::family
