// Gemma 4's dense text models. Like Gemma 3, but norms scale by their weight alone, values have one too, and full
// attention has larger heads. In the small sizes each layer has an embedding of its own, and the last layers attend to
// the keys and values of earlier ones.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <numbers>
#include <span>

#include "core/error.h"
#include "graph/ops.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"
#include "models/families/shared/layer_types.h"
#include "models/families/shared/transformer.h"
#include "nn/family_layers.h"

namespace whelp::family {
namespace {

constexpr const char* kActivation = "gelu_pytorch_tanh";
constexpr const char* kPerLayer = "per_layer_config";

struct Config : TransformerConfig {
  /// Of full attention.
  int64_t full_head_size = 0;
  int full_kv_heads = 0;
  /// There, values come from k_proj too.
  bool keys_are_values = false;
  /// From this one on, a layer takes the keys and values of the last before it that has its window.
  int first_sharing_layer = 0;
  /// Those layers have twice the intermediate size.
  bool double_wide_mlp = false;
  /// Of each layer's own embedding; 0 for none.
  int64_t per_layer_width = 0;

  [[nodiscard]] bool slides(int layer) const { return windows[layer] != 0; }
  [[nodiscard]] bool shares(int layer) const { return layer >= first_sharing_layer; }

  /// With the sizes of one layer.
  [[nodiscard]] TransformerConfig of_layer(int layer) const {
    TransformerConfig own = static_cast<const TransformerConfig&>(*this);
    if (!slides(layer)) {
      own.head_size = full_head_size;
      own.kv_heads = full_kv_heads;
    }
    if (double_wide_mlp && shares(layer)) own.intermediate_size *= 2;
    return own;
  }
};

double root_of(int64_t size) { return std::sqrt(static_cast<double>(size)); }

/// The blocks, with what they need beside the residual stream.
class Blocks {
 public:
  Blocks(const nn::Scope& scope, const nn::Value& embedded, const Config& config) : config_(&config) {
    const int64_t each = config.per_layer_width;
    if (each == 0) return;
    const int64_t all = config.layers * each;
    const nn::Value looked_up = nn::extra_embedding(scope / "embed_tokens_per_layer", all);
    const nn::Value projected = projection(scope / "per_layer_model_projection", embedded, all, false);
    const nn::Value normed =
        config_norm(scope / "per_layer_projection_norm", nn::reshape(projected / root_of(config.width), each), config);
    const nn::Value sum = nn::reshape(normed, all) + looked_up * root_of(each);
    per_layer_inputs_ = nn::split(sum / std::numbers::sqrt2, std::vector(config.layers, each));
  }

  nn::Value operator()(const nn::Scope& scope, nn::Value x, const TransformerConfig& /*config*/, int layer) {
    const TransformerConfig own = config_->of_layer(layer);
    const auto norm = [&](std::string_view name, const nn::Value& y) { return config_norm(scope / name, y, own); };
    x = x + norm("post_attention_layernorm", attend(scope / "self_attn", norm("input_layernorm", x), own, layer));
    x = x + norm("post_feedforward_layernorm", gated_mlp(scope / "mlp", norm("pre_feedforward_layernorm", x), own));
    if (!per_layer_inputs_.empty()) {
      const nn::Value gate = projection(scope / "per_layer_input_gate", x, config_->per_layer_width, false);
      const nn::Value gated = nn::activation(own.activation, gate) * per_layer_inputs_[layer];
      x = x + norm("post_per_layer_input_norm", projection(scope / "per_layer_projection", gated, own.width, false));
    }
    return x * nn::scalar_buffer(scope / "layer_scalar", 1);
  }

 private:
  struct KeysAndValues {
    nn::Value keys, values;
  };

  /// Queries, then keys and then values, as far as the layer has matrices for them.
  [[nodiscard]] std::vector<nn::Value> project(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& own,
                                               int layer) const {
    std::vector<nn::Projection> parts{{"q_proj", own.heads * own.head_size}};
    if (!config_->shares(layer)) {
      parts.push_back({"k_proj", own.kv_heads * own.head_size});
      if (config_->slides(layer) || !config_->keys_are_values) parts.push_back({"v_proj", parts.back().outputs});
    }
    const nn::Value all = nn::stacked_linear(scope, x, parts, {.bias = own.qkv_bias});
    if (parts.size() == 1) return {all};
    std::vector<int64_t> widths(parts.size());
    std::ranges::transform(parts, widths.begin(), &nn::Projection::outputs);
    return nn::split(all, widths);
  }

  nn::Value attend(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& own, int layer) {
    const auto normed_heads = [&](std::string_view name, const nn::Value& y) {
      const nn::Value heads = nn::reshape(y, own.head_size);
      return nn::reshape(name.empty() ? nn::rms_norm(heads, own.norm_epsilon) : config_norm(scope / name, heads, own),
                         y.width());
    };
    const std::vector<nn::Value> parts = project(scope, x, own, layer);
    const nn::Value queries = normed_heads("q_norm", parts.front());
    if (!config_->shares(layer)) {
      latest_.insert_or_assign(own.windows[layer],
                               KeysAndValues{normed_heads("k_norm", parts[1]), normed_heads("", parts.back())});
    }
    const auto& [keys, values] = latest_.at(own.windows[layer]);
    const nn::Value mixed = nn::causal_attention(scope, queries, keys, values, attention_options(own, layer));
    return nn::named(scope, projection(scope / "o_proj", mixed, own.width, own.output_bias));
  }

  const Config* config_;
  std::vector<nn::Value> per_layer_inputs_;
  /// By window.
  std::map<int, KeysAndValues> latest_;
};

nn::Logits logits(const Config& config, const nn::Scope& root) {
  const nn::Scope scope = root / "model";
  const nn::Table tokens = nn::table(scope / "embed_tokens", config.vocabulary, config.width);
  const nn::Value embedded = nn::token_embedding(tokens) * root_of(config.width);
  const nn::Value x = transformer_layers(scope, embedded, config, Blocks(scope, embedded, config));
  return transformer_head(root, x, tokens, config);
}

void add_gguf_layers(GgufLayout& layout, const Config& config) {
  // llama.cpp takes the last two layers with keys of their own for the two kinds.
  const int own = config.first_sharing_layer;
  if (own < 2 || (own < config.layers && (!config.slides(own - 2) || config.slides(own - 1)))) {
    refuse_gguf("gemma4", "layer_types that do not end in sliding and full attention before the shared layers");
  }
  const auto sliding = std::ranges::find_if(config.windows, std::identity{});
  if (sliding == config.windows.end()) refuse_gguf("gemma4", "layer_types without sliding attention");
  std::vector<bool> slides;
  std::vector<int32_t> kv_heads;
  std::vector<int32_t> intermediate_sizes;
  for (int layer = 0; layer < config.layers; ++layer) {
    const TransformerConfig sizes = config.of_layer(layer);
    slides.push_back(config.slides(layer));
    kv_heads.push_back(sizes.kv_heads);
    intermediate_sizes.push_back(static_cast<int32_t>(sizes.intermediate_size));
  }
  layout.set("attention.sliding_window", int64_t{*sliding});
  layout.set("attention.sliding_window_pattern", slides);
  layout.set("attention.head_count_kv", kv_heads);
  layout.set("attention.shared_kv_layers", int64_t{config.layers - own});
  layout.set("feed_forward_length", intermediate_sizes);
}

GgufLayout gguf(const Config& config) {
  // The usual keys are those of full attention, which the last layer has.
  const TransformerConfig full = config.of_layer(config.layers - 1);
  GgufLayout layout =
      transformer_gguf("gemma4", full, {.any_head_size = true, .windows = true, .activation = kActivation});
  add_gguf_layers(layout, config);
  add_gguf_divisors(layout, full.rope, full.head_size);
  for (const char* key : {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"}) {
    layout.set(key, config.head_size);
  }
  layout.set("rope.freq_base_swa", static_cast<float>(config.sliding_rope.value_or(config.rope).theta));
  layout.set("embedding_length_per_layer_input", config.per_layer_width);
  layout.set("final_logit_softcapping", config.soft_cap);
  layout.modules["model.layers.{}.post_attention_layernorm"] = {"blk.{}.post_attention_norm"};
  layout.modules.insert({{"model.embed_tokens_per_layer", {"per_layer_token_embd"}},
                         {"model.per_layer_model_projection", {"per_layer_model_proj"}},
                         {"model.per_layer_projection_norm", {"per_layer_proj_norm"}},
                         {"model.layers.{}.pre_feedforward_layernorm", {"blk.{}.ffn_norm"}},
                         {"model.layers.{}.post_feedforward_layernorm", {"blk.{}.post_ffw_norm"}},
                         {"model.layers.{}.per_layer_input_gate", {"blk.{}.inp_gate"}},
                         {"model.layers.{}.per_layer_projection", {"blk.{}.proj"}},
                         {"model.layers.{}.post_per_layer_input_norm", {"blk.{}.post_norm"}}});
  layout.parameters["model.layers.{}.layer_scalar"] = {{.name = "blk.{}.layer_output_scale.weight"}};
  return layout;
}

void read_attention(ConfigReader& file, Config& config) {
  config.qkv_bias = config.output_bias = file.flag("attention_bias", false);
  config.attention_scale = 1;
  config.windows = read_windows(file, config.layers, file.positive_size("sliding_window", 512),
                                [](int layer) { return (layer + 1) % 6 != 0; });
  config.windows.back() = 0;  // whatever layer_types says, as in transformers
  // With "vision", only an image's tokens see later ones.
  file.expect("use_bidirectional_attention", {nullptr, "vision"});
}

struct Heads {
  int64_t size;
  int kv_heads;
  bool operator==(const Heads&) const = default;
};

/// Each layer's, or none if the file does not list them.
std::vector<Heads> read_listed_heads(ConfigReader& file, const Config& config) {
  file.ignore(kPerLayer);
  const nlohmann::json& listed = member(file.file(), kPerLayer);
  if (listed.is_null()) return {};
  if (!listed.is_object()) refuse("{} cannot be {}", kPerLayer, excerpt(listed));
  std::vector heads(config.layers, Heads{config.head_size, config.kv_heads});
  for (const auto& item : listed.items()) {
    const std::string& key = item.key();
    size_t layer = heads.size();
    const char* end = std::from_chars(key.data(), key.data() + key.size(), layer).ptr;
    if (end != key.data() + key.size() || layer >= heads.size()) refuse("{} has no layer {}", kPerLayer, quote(key));
    check_keys(item.value(), kPerLayer, {}, {"head_dim", "num_key_value_heads"});
    heads[layer] = {read_size(item.value(), "head_dim", config.head_size),
                    read_size(item.value(), "num_key_value_heads", config.kv_heads)};
  }
  return heads;
}

// Later versions of transformers list these sizes for each layer. whelp writes the two keys, which every version reads.
void read_full_heads(ConfigReader& file, Config& config) {
  const std::vector<Heads> listed = read_listed_heads(file, config);
  const Heads usual = listed.empty() ? Heads{512, config.kv_heads} : listed.back();
  config.full_head_size = file.size("global_head_dim", file.from_scratch() ? config.head_size : usual.size);
  check_range("global_head_dim", config.full_head_size, op::Attention::kMaxHeadSize);
  if (config.full_head_size % 2 != 0) refuse("global_head_dim must be even, not {}", config.full_head_size);
  config.keys_are_values = file.flag("attention_k_eq_v", false);
  constexpr const char* kFullHeads = "num_global_key_value_heads";
  config.full_kv_heads = config.keys_are_values ? file.optional_size(kFullHeads, usual.kv_heads) : config.kv_heads;
  if (config.full_kv_heads == 0 || config.heads % config.full_kv_heads != 0) {
    refuse("{} must divide the {} heads, and cannot be {}", kFullHeads, config.heads, config.full_kv_heads);
  }
  for (int layer = 0; layer < std::ssize(listed); ++layer) {
    const TransformerConfig own = config.of_layer(layer);
    if (listed[layer] == Heads{own.head_size, own.kv_heads}) continue;
    refuse("{} must give layer {} a head_dim of {} and {} KV heads: whelp has one size for each type of layer",
           kPerLayer, layer, own.head_size, own.kv_heads);
  }
}

void read_sharing(ConfigReader& file, Config& config) {
  const int shared = file.size("num_kv_shared_layers", 0);
  config.first_sharing_layer = std::max(config.layers - shared, 0);
  const std::span own = std::span(config.windows).first(config.first_sharing_layer);
  for (int layer = config.first_sharing_layer; layer < config.layers; ++layer) {
    if (std::ranges::count(own, config.windows[layer]) > 0) continue;
    refuse("num_kv_shared_layers is {}, which leaves layer {} no earlier one of its type to share with", shared, layer);
  }
  config.double_wide_mlp = file.flag("use_double_wide_mlp", false);
}

void read_per_layer_embeddings(ConfigReader& file, Config& config) {
  constexpr const char* kWidth = "hidden_size_per_layer_input";
  config.per_layer_width = file.size(kWidth, file.from_scratch() ? 0 : 256);
  if (config.per_layer_width == 0) return;
  check_range(kWidth, config.per_layer_width, kMaxWidth / config.layers);
  if (const int rows = file.size("vocab_size_per_layer_input", 262144); rows != config.vocabulary) {
    refuse("vocab_size_per_layer_input must be the vocab_size, {}, and cannot be {}", config.vocabulary, rows);
  }
}

nlohmann::json from_gguf(GgufKeys& keys) {
  nlohmann::json config = transformer_from_gguf(keys);
  const std::vector<int> slides = keys.by_layer("attention.sliding_window_pattern");
  const std::vector<int> kv_heads = keys.by_layer("attention.head_count_kv");
  const std::vector<int> intermediate_sizes = keys.by_layer("feed_forward_length");
  const auto first = [&](int mark) { return (std::ranges::find(slides, mark) - slides.begin()) % std::ssize(slides); };
  const int shared = keys.size("attention.shared_kv_layers", 0);
  const double cap = keys.number("final_logit_softcapping", 0);
  const nlohmann::json sliding_rope{{"rope_type", "default"}, {"rope_theta", keys.number("rope.freq_base_swa", 1e4)}};
  config.update({{"enable_moe_block", keys.size("expert_count", 0) > 0},
                 {"layer_types", layer_types_where(slides, 1, "sliding_attention")},
                 {"sliding_window", keys.size("attention.sliding_window")},
                 {"global_head_dim", config["head_dim"]},
                 {"head_dim", keys.size("attention.key_length_swa")},
                 {"num_key_value_heads", kv_heads[first(1)]},
                 {"num_global_key_value_heads", kv_heads.back()},
                 {"attention_k_eq_v", !keys.has_tensor(fmt::format("blk.{}.attn_v.weight", first(0)))},
                 {"num_kv_shared_layers", shared},
                 {"intermediate_size", intermediate_sizes.front()},
                 {"use_double_wide_mlp", intermediate_sizes.back() != intermediate_sizes.front()},
                 {"hidden_size_per_layer_input", keys.size("embedding_length_per_layer_input", 0)},
                 {"vocab_size_per_layer_input", keys.vocabulary()},
                 {"final_logit_softcapping", cap == 0 ? nlohmann::json() : nlohmann::json(cap)},
                 {"rope_scaling", nullptr},
                 {"partial_rotary_factor", nullptr},
                 {"rope_parameters",
                  {{"full_attention", proportional_rope_from_gguf(keys)}, {"sliding_attention", sliding_rope}}}});
  for (int64_t layer = std::max<int64_t>(std::ssize(slides) - shared, 0); layer < std::ssize(slides); ++layer) {
    for (const char* name : {"k", "v", "k_norm"}) keys.leave_out(fmt::format("blk.{}.attn_{}.", layer, name));
  }
  return config;
}

ModelSpec read(ConfigReader& file) {
  if (file.flag("enable_moe_block", false)) {
    refuse("enable_moe_block is true, but whelp runs only the dense sizes of Gemma 4, not its mixture of experts");
  }
  Config config{read_transformer(file, {.vocabulary = 262144,
                                        .context = 131072,
                                        .layers = 30,
                                        .heads = 8,
                                        .kv_heads = 4,
                                        .hidden_size = 2304,
                                        .intermediate_size = 9216,
                                        .head_size = 256,
                                        .rope_theta = 1e6,
                                        .tied = true,
                                        .activation = kActivation,
                                        .activation_key = "hidden_activation",
                                        .sliding_rope_theta = 1e4,
                                        .proportional_rope = true})};
  config.soft_cap = read_soft_cap(file);
  read_attention(file, config);
  read_full_heads(file, config);
  read_sharing(file, config);
  read_per_layer_embeddings(file, config);
  // Without the key, transformers would pad with token 0, and not train it.
  file.write("pad_token_id", nullptr);

  const nn::Sizes& sizes = config;
  ModelSpec spec{sizes, std::bind_front(logits, config), std::bind_front(gguf, config)};
  // Published files have these for every layer.
  for (int layer = config.first_sharing_layer; layer < config.layers; ++layer) {
    for (const char* module : {"k_proj", "v_proj", "k_norm"}) {
      spec.carried.push_back(fmt::format("model.layers.{}.self_attn.{}.", layer, module));
    }
  }
  return spec;
}

}  // namespace

Family gemma4_text() {
  Family family = transformer_family("gemma4_text", "Gemma 4", "Gemma4ForCausalLM", read, {"gemma4", from_gguf});
  family.multimodal =
      Multimodal{.model_type = "gemma4", .towers = {"vision_tower", "audio_tower", "embed_vision", "embed_audio"}};
  family.overflows_f16 = true;
  return family;
}

}  // namespace whelp::family
