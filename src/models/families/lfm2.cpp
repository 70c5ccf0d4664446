// LFM2's and LFM2.5's dense models: most layers mix tokens with a gated short convolution, and the others attend.

#include <algorithm>
#include <functional>

#include "core/arithmetic.h"
#include "core/error.h"
#include "io/json.h"
#include "models/config_values.h"
#include "models/families/shared/layer_types.h"
#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

constexpr int64_t kUsualIntermediateSize = 12288;
constexpr int64_t kMaxIntermediateSize = 1 << 19;
/// From scratch: the layers for each one that attends.
constexpr int kUsualInterval = 3;

struct Config : TransformerConfig {
  std::vector<bool> convolves;
  nn::ConvolutionOptions convolution;
};

nn::Value short_convolution(const nn::Scope& scope, const nn::Value& x, const Config& config) {
  const int64_t width = config.width;
  const bool bias = config.convolution.bias;
  const std::vector<nn::Value> parts =
      nn::split(projection(scope / "in_proj", x, 3 * width, bias), {width, width, width});
  const nn::Value mixed = nn::causal_convolution(scope / "conv", parts[0] * parts[2], config.convolution);
  return nn::named(scope, projection(scope / "out_proj", parts[1] * mixed, width, bias));
}

nn::Value attention(const nn::Scope& scope, const nn::Value& x, const Config& config) {
  const auto normed = [&](const char* matrix, const char* norm, int heads) {
    const int64_t width = heads * config.head_size;
    const nn::Value by_head = nn::reshape(projection(scope / matrix, x, width, false), config.head_size);
    return nn::reshape(config_norm(scope / norm, by_head, config), width);
  };
  const nn::Value queries = normed("q_proj", "q_layernorm", config.heads);
  const nn::Value keys = normed("k_proj", "k_layernorm", config.kv_heads);
  const nn::Value values = projection(scope / "v_proj", x, keys.width(), false);
  const nn::Value mixed = nn::causal_attention(scope, queries, keys, values, attention_options(config));
  return nn::named(scope, projection(scope / "out_proj", mixed, config.width, false));
}

nn::Value feed_forward(const nn::Scope& scope, const nn::Value& x, const Config& config) {
  const int64_t size = config.intermediate_size;
  const nn::Value gate_up = nn::stacked_linear(scope, x, {{"w1", size}, {"w3", size}}, {.bias = false});
  return nn::named(scope, projection(scope / "w2", nn::gated_activation("silu", gate_up), config.width, false));
}

nn::Logits logits(const Config& config, const nn::Scope& root) {
  const auto block = [&](const nn::Scope& scope, nn::Value x, const TransformerConfig& /*same*/, int layer) {
    const nn::Value normed = config_norm(scope / "operator_norm", x, config);
    x = x + (config.convolves[layer] ? short_convolution(scope / "conv", normed, config)
                                     : attention(scope / "self_attn", normed, config));
    return x + feed_forward(scope / "feed_forward", config_norm(scope / "ffn_norm", x, config), config);
  };
  const nn::Scope scope = root / "model";
  const nn::Table tokens = nn::table(scope / "embed_tokens", config.vocabulary, config.width);
  const nn::Value x = config_norm(scope / "embedding_norm",
                                  transformer_layers(scope, nn::token_embedding(tokens), config, block), config);
  return nn::output_head(x, config.tied ? tokens : nn::table(root / "lm_head", config.vocabulary, config.width));
}

GgufLayout gguf(const Config& config) {
  if (config.convolution.bias) refuse_gguf("lfm2", "conv_bias");
  if (std::ranges::count(config.convolves, config.convolves.front()) == config.layers) {
    refuse_gguf("lfm2", "layer_types of only one kind");
  }
  GgufLayout layout = transformer_gguf("lfm2", config);
  std::vector<int32_t> kv_heads;
  kv_heads.reserve(config.layers);
  for (const bool convolves : config.convolves) kv_heads.push_back(convolves ? 0 : config.kv_heads);
  layout.set("attention.head_count_kv", kv_heads);
  layout.set("shortconv.l_cache", int64_t{config.convolution.taps});
  const Shape taps{config.width, config.convolution.taps};
  layout.modules.insert(
      {{"model.layers.{}.operator_norm", {"blk.{}.attn_norm"}},
       {"model.layers.{}.conv.in_proj", {"blk.{}.shortconv.in_proj"}},
       {"model.layers.{}.conv.conv", {.name = "blk.{}.shortconv.conv", .shape = taps, .stays_f32 = true}},
       {"model.layers.{}.conv.out_proj", {"blk.{}.shortconv.out_proj"}},
       {"model.layers.{}.self_attn.q_layernorm", {"blk.{}.attn_q_norm"}},
       {"model.layers.{}.self_attn.k_layernorm", {"blk.{}.attn_k_norm"}},
       {"model.layers.{}.self_attn.out_proj", {"blk.{}.attn_output"}},
       {"model.layers.{}.ffn_norm", {"blk.{}.ffn_norm"}},
       {"model.layers.{}.feed_forward.w1", {"blk.{}.ffn_gate"}},
       {"model.layers.{}.feed_forward.w3", {"blk.{}.ffn_up"}},
       {"model.layers.{}.feed_forward.w2", {"blk.{}.ffn_down"}},
       {"model.embedding_norm", {"token_embd_norm"}}});
  return layout;
}

/// The published configs state a size that is still to be scaled and rounded up.
int64_t read_intermediate_size(ConfigReader& file, const TransformerConfig& config) {
  const int64_t stated = file.from_scratch() ? config.intermediate_size : kUsualIntermediateSize;
  int64_t size = file.size("block_ff_dim", read_size(file.file(), "intermediate_size", stated));
  file.write("intermediate_size", size);
  const bool is_scaled = file.flag("block_auto_adjust_ff_dim", !file.from_scratch());
  const double multiplier = file.number("block_ffn_dim_multiplier", 1);
  const int64_t step = file.size("block_multiple_of", 256);
  if (is_scaled) {
    if (!(multiplier > 0 && multiplier <= 1024)) {
      refuse("block_ffn_dim_multiplier must be above 0 and at most 1024, not {}", multiplier);
    }
    check_range("block_multiple_of", step, kMaxIntermediateSize);
    const int64_t two_thirds = 2 * size / 3;
    size = round_up(static_cast<int64_t>(multiplier * static_cast<double>(two_thirds)), step);
  }
  check_range("the intermediate size that block_ff_dim gives", size, kMaxIntermediateSize);
  return file.tied_size("hidden", size);
}

std::vector<bool> read_convolving_layers(ConfigReader& file, int layers) {
  const nlohmann::json& attending = member(file.file(), "full_attn_idxs");
  if (!attending.is_null() &&
      !(attending.is_array() && std::ranges::all_of(attending, &nlohmann::json::is_number_integer))) {
    refuse("full_attn_idxs must be a list of layers, not {}", excerpt(attending));
  }
  return read_layer_types(file, layers, "conv", [&](int layer) {
    if (file.from_scratch()) return (layer + 1) % std::min(kUsualInterval, layers) != 0;
    return attending.is_array() && std::ranges::count(attending, nlohmann::json(layer)) == 0;
  });
}

nlohmann::json from_gguf(GgufKeys& keys) {
  nlohmann::json config = transformer_from_gguf(keys);
  config["norm_eps"] = config["rms_norm_eps"];
  config["block_auto_adjust_ff_dim"] = false;
  config["layer_types"] = layer_types_where(keys.by_layer("attention.head_count_kv"), 0, "conv");
  config["conv_L_cache"] = keys.size("shortconv.l_cache");
  return config;
}

ModelSpec read(ConfigReader& file) {
  Config config{read_transformer(file, {.vocabulary = 65536,
                                        .context = 128000,
                                        .kv_heads = 8,
                                        .hidden_size = 2560,
                                        .intermediate_size = kUsualIntermediateSize,
                                        .norm_epsilon = 1e-5F,
                                        .norm_epsilon_key = "norm_eps",
                                        .rope_theta = 1e6,
                                        .tied = true})};
  config.intermediate_size = read_intermediate_size(file, config);
  config.tied = read_flag(file.file(), "tie_embedding", config.tied);
  file.write("tie_word_embeddings", config.tied);
  config.convolves = read_convolving_layers(file, config.layers);
  config.convolution = {.taps = file.size("conv_L_cache", 3), .bias = file.flag("conv_bias", false)};
  file.expect("conv_L_cache", {2, 3, 4});
  file.expect("theta", {config.rope.theta});
  file.expect("hidden_act", {"silu"});
  file.expect("block_use_swiglu", {true});
  file.write("pad_token_id", nullptr);  // transformers' default is an id of the published tokenizer
  const nn::Sizes& sizes = config;
  return {sizes, std::bind_front(logits, config), std::bind_front(gguf, config)};
}

}  // namespace

Family lfm2() { return transformer_family("lfm2", "LFM2", "Lfm2ForCausalLM", read, {"lfm2", from_gguf}); }

}  // namespace whelp::family
