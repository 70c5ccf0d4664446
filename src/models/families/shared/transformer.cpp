#include "models/families/shared/transformer.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "graph/ops.h"
#include "io/json.h"
#include "models/config_values.h"
#include "models/families/shared/layer_types.h"
#include "nn/activations.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr int64_t kMaxIntermediateSize = 1 << 20;
constexpr int64_t kMaxQueryHeads = 1 << 10;
/// Matmuls are fastest at a multiple of this.
constexpr int64_t kIntermediateStep = 64;

/// The run gives the other sizes.
TransformerDefaults scratch_defaults(TransformerDefaults defaults) {
  defaults.head_size = 0;
  defaults.norm_epsilon = 1e-5F;
  defaults.tied = true;
  return defaults;
}

void check_config(const TransformerConfig& config) {
  check_sizes(config, kMaxQueryHeads);
  check_range("the intermediate size", config.intermediate_size, kMaxIntermediateSize);
  check_range("the number of KV heads", config.kv_heads, config.heads);
  if (config.heads % config.kv_heads != 0) {
    refuse("the number of heads, {}, must be a multiple of the number of KV heads, {}", config.heads, config.kv_heads);
  }
  check_range("a head's size", config.head_size, op::Attention::kMaxHeadSize);
  if (config.head_size % 2 != 0) {
    refuse("a head's size must be even, since RoPE rotates pairs, but it is {}", config.head_size);
  }
  check_rope(config.rope, config.head_size);
  check_epsilon(config.norm_epsilon);
}

void refuse_the_unread(const ConfigReader& file, int64_t context) {
  const auto expect = [&](const char* key, const std::vector<json>& neutral) {
    if (!file.was_read(key)) file.expect(key, neutral);
  };
  expect("is_causal", {true, nullptr});
  expect("use_sliding_window", {false, nullptr});
  expect("sliding_window", {nullptr, context});
  for (const char* key :
       {"attention_chunk_size", "pruned_heads", "quantization_config", "auto_map", "per_layer_config"}) {
    expect(key, {nullptr, json::object()});
  }
  for (const json& type : member(file.file(), "layer_types")) {
    if (type == "full_attention" || file.was_read("layer_types")) continue;
    refuse("layer_types has {}, but whelp computes only with \"full_attention\"", excerpt(type));
  }
}

nn::Value times(const nn::Value& x, double factor) { return factor == 1 ? x : x * factor; }

nn::Logits transformer_logits(const nn::Scope& root, const TransformerConfig& config, const TransformerBlock& block) {
  const nn::Scope scope = root / "model";
  const nn::Table tokens = nn::table(scope / "embed_tokens", config.vocabulary, config.width);
  const nn::Value x =
      transformer_layers(scope, times(nn::token_embedding(tokens), config.embedding_scale), config, block);
  return transformer_head(root, x, tokens, config);
}

/// Side by side, from a matrix each or from one that is named `fused`.
nn::Value projections(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& config, const char* fused,
                      const std::vector<nn::Projection>& parts, bool bias) {
  if (!config.fused_projections) return nn::stacked_linear(scope, x, parts, {.bias = bias});
  int64_t outputs = 0;
  for (const nn::Projection& part : parts) outputs += part.outputs;
  return projection(scope / fused, x, outputs, bias);
}

nn::AttentionOptions options_with(const TransformerConfig& config, const Rope* rope, int window) {
  nn::AttentionOptions options{.heads = config.heads,
                               .key_heads = config.kv_heads,
                               .dropout = config.dropout,
                               .window = window,
                               .qk_norm = config.qk_norm,
                               .qk_norm_epsilon = config.norm_epsilon,
                               .qk_norm_offset = config.norm_offset,
                               .scale = config.attention_scale};
  if (rope != nullptr) set_rope(options, *rope, config.head_size);
  return options;
}

void check_gguf_features(std::string_view architecture, const TransformerConfig& config, const GgufFeatures& features) {
  const auto matters = [&](int window) { return window != 0 && window < config.context; };
  if (std::ranges::any_of(config.windows, matters) && !features.windows) refuse_gguf(architecture, "a sliding window");
  if ((config.output_bias || config.mlp_bias) && !features.biases) {
    refuse_gguf(architecture, "biases in o_proj or the MLP");
  }
  if (config.heads * config.head_size != config.width && !features.any_head_size) {
    refuse_gguf(architecture, "a head_dim other than hidden_size / num_attention_heads");
  }
  if (find_activation(config.activation) != find_activation(features.activation)) {
    refuse_gguf(architecture, "the activation " + config.activation);
  }
}

void derive_settings(SettingValues& run) {
  if (setting_in<int64_t>(run, "key_heads") == 0) run["key_heads"] = run.at("heads");
  // Three matrices of this size hold as many weights as GPT-2's two.
  if (setting_in<int64_t>(run, "hidden") == 0) {
    run["hidden"] = round_up(8 * setting_in<int64_t>(run, "width") / 3, kIntermediateStep);
  }
}

void check_settings(const SettingValues& run, bool from_scratch) {
  if (!from_scratch) return;  // a trained model's heads have a size of their own
  check_multiple(run, "width", "heads");
  if (const int64_t size = setting_in<int64_t>(run, "width") / setting_in<int64_t>(run, "heads"); size % 2 != 0) {
    refuse("width / heads must be even, since RoPE rotates pairs, not {}", size);
  }
  check_multiple(run, "heads", "key_heads");
}

}  // namespace

TransformerConfig read_transformer(ConfigReader& file, const TransformerDefaults& defaults) {
  const TransformerDefaults usual = file.from_scratch() ? scratch_defaults(defaults) : defaults;
  TransformerConfig config{{.vocabulary = file.size("vocab_size", usual.vocabulary, "vocabulary"),
                            .context = file.size("max_position_embeddings", usual.context, "context"),
                            .layers = file.size("num_hidden_layers", usual.layers, "layers"),
                            .heads = file.size("num_attention_heads", usual.heads, "heads"),
                            .width = file.size("hidden_size", usual.hidden_size, "width"),
                            .dropout = file.fraction("attention_dropout", 0, "dropout")}};
  const int64_t even_share = config.width / std::max(config.heads, 1);
  config.kv_heads =
      file.optional_size("num_key_value_heads", usual.kv_heads != 0 ? usual.kv_heads : config.heads, "key_heads");
  config.head_size = file.optional_size("head_dim", usual.head_size != 0 ? usual.head_size : even_share);
  config.intermediate_size = file.size("intermediate_size", usual.intermediate_size, "hidden");
  config.activation = file.activation(usual.activation_key, usual.activation);
  config.norm_epsilon = file.fraction(usual.norm_epsilon_key, usual.norm_epsilon);
  config.tied = file.flag("tie_word_embeddings", usual.tied);
  if (usual.sliding_rope_theta == 0) {
    config.rope = read_rope(
        file, config.context,
        {usual.rope_theta, usual.rope_as_in_phi, usual.rotated_share, usual.rope_keys, usual.rope_parameters});
  } else {
    const LayerRopes ropes = usual.proportional_rope
                                 ? read_proportional_ropes(file, usual.rope_theta, usual.sliding_rope_theta)
                                 : read_layer_ropes(file, config.context, usual.rope_theta, usual.sliding_rope_theta);
    config.rope = ropes.full;
    config.sliding_rope = ropes.sliding;
  }
  check_config(config);
  return config;
}

float read_soft_cap(ConfigReader& file) {
  constexpr const char* kKey = "final_logit_softcapping";
  if (file.take(kKey).is_null()) return 0;
  const double cap = file.number(kKey, 0);
  if (cap < std::numeric_limits<float>::min() || cap > std::numeric_limits<float>::max()) {
    refuse("{} must be above 0 or null, and cannot be {}", kKey, cap);
  }
  return static_cast<float>(cap);
}

int read_window(ConfigReader& file, int otherwise) {
  constexpr const char* kKey = "sliding_window";
  if (file.file().contains(kKey) ? file.file()[kKey].is_null() : otherwise == 0) {
    file.write(kKey, nullptr);
    return 0;
  }
  const int window = file.size(kKey, otherwise);
  if (window == 0) refuse("{} must be above 0 or null", kKey);
  return window;
}

std::vector<int> read_windows(ConfigReader& file, int layers, int window,
                              const std::function<bool(int layer)>& slides) {
  std::vector<int> windows;
  for (const bool is_sliding : read_layer_types(file, layers, "sliding_attention", slides)) {
    if (is_sliding && window == 0) refuse(R"(layer_types has "sliding_attention", but there is no sliding_window)");
    windows.push_back(is_sliding ? window : 0);
  }
  return windows;
}

nn::Value projection(const nn::Scope& scope, const nn::Value& x, int64_t outputs, bool bias) {
  return nn::linear(scope, x, outputs, {.bias = bias, .transposed = true});
}

nn::Value config_norm(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& config) {
  return nn::rms_norm(scope, x, config.norm_epsilon, config.norm_offset);
}

nn::AttentionOptions attention_options(const TransformerConfig& config) {
  return options_with(config, &config.rope, 0);
}

nn::AttentionOptions attention_options(const TransformerConfig& config, int layer) {
  const int window = config.windows.empty() ? 0 : config.windows.at(layer);
  if (!config.without_rope.empty() && config.without_rope.at(layer)) return options_with(config, nullptr, window);
  return options_with(config, window != 0 && config.sliding_rope ? &*config.sliding_rope : &config.rope, window);
}

nn::Value self_attention(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& config,
                         const nn::AttentionOptions& options) {
  const int64_t kv_size = config.kv_heads * config.head_size;
  const nn::Value qkv = projections(
      scope, x, config, "qkv_proj",
      {{"q_proj", config.heads * config.head_size}, {"k_proj", kv_size}, {"v_proj", kv_size}}, config.qkv_bias);
  const nn::Value mixed = nn::causal_attention(scope, qkv, options);
  return nn::named(scope, projection(scope / "o_proj", mixed, config.width, config.output_bias));
}

nn::Value gated_mlp(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& config) {
  const int64_t size = config.intermediate_size;
  const nn::Value gate_up =
      projections(scope, x, config, "gate_up_proj", {{"gate_proj", size}, {"up_proj", size}}, config.mlp_bias);
  const nn::Value gated = nn::gated_activation(config.activation, gate_up);
  return nn::named(scope, projection(scope / "down_proj", gated, config.width, config.mlp_bias));
}

nn::Value pre_norm_block(const nn::Scope& scope, nn::Value x, const TransformerConfig& config, int layer) {
  const auto norm = [&](std::string_view name) { return config_norm(scope / name, x, config); };
  const nn::Value attended =
      self_attention(scope / "self_attn", norm("input_layernorm"), config, attention_options(config, layer));
  x = x + times(attended, config.residual_scale);
  return x + times(gated_mlp(scope / "mlp", norm("post_attention_layernorm"), config), config.residual_scale);
}

nn::Value transformer_layers(const nn::Scope& scope, nn::Value x, const TransformerConfig& config,
                             const TransformerBlock& block) {
  x = nn::checkpoint(x);
  for (int layer = 0; layer < config.layers; ++layer) {
    const nn::Scope own = scope / "layers" / layer;
    x = nn::checkpoint(nn::named(own, block(own, x, config, layer)));
  }
  return x;
}

nn::Logits transformer_head(const nn::Scope& root, const nn::Value& x, const nn::Table& tokens,
                            const TransformerConfig& config) {
  const nn::Value normed = times(config_norm(root / "model" / "norm", x, config), config.logit_scale);
  const nn::Table head = config.tied ? tokens : nn::table(root / "lm_head", config.vocabulary, config.width);
  return nn::output_head(normed, head, config.soft_cap);
}

GgufLayout transformer_gguf(std::string_view architecture, const TransformerConfig& config,
                            const GgufFeatures& features) {
  check_gguf_features(architecture, config, features);
  GgufLayout layout(architecture, config, config.intermediate_size);
  layout.metadata.insert(layout.metadata.end(), {{"vocab_size", config.vocabulary},
                                                 {"attention.head_count_kv", config.kv_heads},
                                                 {"attention.key_length", config.head_size},
                                                 {"attention.value_length", config.head_size},
                                                 {"attention.layer_norm_rms_epsilon", config.norm_epsilon}});
  add_gguf_rope(layout, config.rope, config.head_size, features.rope_scaling);
  layout.modules = {{"model.embed_tokens", {"token_embd"}},
                    {"model.layers.{}.input_layernorm", {"blk.{}.attn_norm"}},
                    {"model.layers.{}.self_attn.q_proj", {"blk.{}.attn_q"}},
                    {"model.layers.{}.self_attn.k_proj", {"blk.{}.attn_k"}},
                    {"model.layers.{}.self_attn.v_proj", {"blk.{}.attn_v"}},
                    {"model.layers.{}.self_attn.qkv_proj", {"blk.{}.attn_qkv"}},
                    {"model.layers.{}.self_attn.q_norm", {"blk.{}.attn_q_norm"}},
                    {"model.layers.{}.self_attn.k_norm", {"blk.{}.attn_k_norm"}},
                    {"model.layers.{}.self_attn.o_proj", {"blk.{}.attn_output"}},
                    {"model.layers.{}.post_attention_layernorm", {"blk.{}.ffn_norm"}},
                    {"model.layers.{}.mlp.gate_proj", {"blk.{}.ffn_gate"}},
                    {"model.layers.{}.mlp.up_proj", {"blk.{}.ffn_up"}},
                    {"model.layers.{}.mlp.gate_up_proj", {"blk.{}.ffn_up"}},
                    {"model.layers.{}.mlp.down_proj", {"blk.{}.ffn_down"}},
                    {"model.norm", {"output_norm"}},
                    {"lm_head", {"output"}}};
  if (features.interleaved) {
    for (const char* module : {"model.layers.{}.self_attn.q_proj", "model.layers.{}.self_attn.k_proj"}) {
      layout.modules.at(module).interleaved_head = config.head_size;
    }
  }
  return layout;
}

json transformer_from_gguf(GgufKeys& keys) {
  const int width = keys.size("embedding_length");
  const int heads = keys.size("attention.head_count");
  const int head_size = keys.size("attention.key_length", width / std::max(heads, 1));
  json config{{"vocab_size", keys.vocabulary()},
              {"max_position_embeddings", keys.size("context_length")},
              {"num_hidden_layers", keys.size("block_count")},
              {"num_attention_heads", heads},
              {"num_key_value_heads", keys.size("attention.head_count_kv", heads)},
              {"head_dim", head_size},
              {"hidden_size", width},
              {"intermediate_size", keys.size("feed_forward_length")},
              {"rms_norm_eps", keys.number("attention.layer_norm_rms_epsilon")},
              {"tie_word_embeddings", !keys.has_tensor("output.weight")},
              {"attention_bias", keys.has_in_a_block("attn_output.bias")},
              {"mlp_bias", keys.has_in_a_block("ffn_down.bias")}};
  config.update(rope_from_gguf(keys, head_size));
  return config;
}

ModelSpec transformer_model(const TransformerConfig& config, TransformerBlock block,
                            std::function<GgufLayout(const TransformerConfig&)> gguf) {
  const nn::Sizes& sizes = config;
  ModelSpec spec{sizes, [config, block = std::move(block)](const nn::Scope& root) {
                   return transformer_logits(root, config, block);
                 }};
  if (gguf) spec.gguf = std::bind_front(std::move(gguf), config);
  return spec;
}

Family transformer_family(std::string model_type, std::string title, std::string_view class_name,
                          std::function<ModelSpec(ConfigReader&)> read, Family::FromGguf from_gguf) {
  const auto read_all = [read = std::move(read)](ConfigReader& file) {
    ModelSpec spec = read(file);
    refuse_the_unread(file, spec.sizes.context);
    return spec;
  };
  return {.model_type = std::move(model_type),
          .title = std::move(title),
          .class_name = class_name,
          .read = read_all,
          .from_gguf = from_gguf,
          .context_may_grow = true,
          .presets = {"llama-tiny", "llama-tiny"},
          .settings = {{"key_heads", "Llama", int64_t{0}, "KV heads, which must divide heads; by default as many", 1,
                        kMaxQueryHeads},
                       {"hidden", "Llama", int64_t{0},
                        "Intermediate size of the MLP; by default about 8/3 of the width", 1, kMaxIntermediateSize}},
          .derive_settings = derive_settings,
          .check_settings = check_settings};
}

}  // namespace whelp
