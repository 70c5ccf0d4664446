// Qwen3-MoE: a Qwen3 whose MLPs, or some of them, are mixtures of experts.

#include <algorithm>

#include "core/arithmetic.h"
#include "core/error.h"
#include "graph/ops.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"
#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

constexpr std::string_view kGgufName = "qwen3moe";
constexpr int64_t kMaxExpertSize = 1 << 14;

struct Mixture {
  nn::ExpertOptions options;
  /// The layers that have an MLP instead.
  std::vector<bool> is_dense;
};

/// Published checkpoints have the first key, and transformers 5 saves the second.
int read_expert_count(ConfigReader& file) {
  const int64_t local = read_size(file.file(), "num_local_experts", 128);
  if (file.file().contains("num_local_experts") && read_size(file.file(), "num_experts", local) != local) {
    refuse("num_experts and num_local_experts are one setting, but they differ");
  }
  return file.size("num_experts", local, "experts");
}

std::vector<bool> read_dense_layers(ConfigReader& file, int layers) {
  const int step = file.size("decoder_sparse_step", 1);
  if (step < 1) refuse("decoder_sparse_step must be above 0");
  const nlohmann::json& listed = file.take("mlp_only_layers");
  if (!listed.is_null() && !(listed.is_array() && std::ranges::all_of(listed, &nlohmann::json::is_number_unsigned))) {
    refuse("mlp_only_layers must be a list of layers' indices, not {}", excerpt(listed));
  }
  std::vector<bool> is_dense(layers);
  for (int layer = 0; layer < layers; ++layer) {
    is_dense[layer] = (layer + 1) % step != 0 || std::count(listed.begin(), listed.end(), layer) > 0;
  }
  return is_dense;
}

Mixture read_mixture(ConfigReader& file, int layers) {
  nn::ExpertOptions options{.experts = read_expert_count(file),
                            .top_k = file.size("num_experts_per_tok", 8, "experts_per_token"),
                            .intermediate_size = file.size("moe_intermediate_size", 768, "expert_hidden")};
  check_range("num_experts", options.experts, op::Route::kMostExperts);
  check_range("num_experts_per_tok", options.top_k, std::min(options.experts, op::Route::kMostChosen));
  check_range("moe_intermediate_size", options.intermediate_size, kMaxExpertSize);
  // A single weight that is normalized is always 1, from which a router learns nothing.
  options.normalize = file.flag("norm_topk_prob", file.from_scratch() && options.top_k > 1);
  file.expect("hidden_act", {"silu", "swish"});
  return {options, read_dense_layers(file, layers)};
}

nn::Value block(const Mixture& mixture, const nn::Scope& scope, nn::Value x, const TransformerConfig& config,
                int layer) {
  if (mixture.is_dense[layer]) return pre_norm_block(scope, x, config, layer);
  const auto norm = [&](std::string_view name) { return config_norm(scope / name, x, config); };
  x = x + self_attention(scope / "self_attn", norm("input_layernorm"), config, attention_options(config, layer));
  return x + nn::mixture_of_experts(scope / "mlp", norm("post_attention_layernorm"), mixture.options);
}

GgufLayout gguf(const Mixture& mixture, const TransformerConfig& config) {
  if (std::ranges::count(mixture.is_dense, true) > 0) refuse_gguf(kGgufName, "layers that have no experts");
  if (!mixture.options.normalize) refuse_gguf(kGgufName, "norm_topk_prob false");
  const int64_t experts = mixture.options.experts;
  const int64_t size = mixture.options.intermediate_size;
  GgufLayout layout = transformer_gguf(kGgufName, config, {.any_head_size = true});
  layout.set("expert_count", experts);
  layout.set("expert_used_count", int64_t{mixture.options.top_k});
  layout.set("expert_feed_forward_length", size);

  GgufLayout::Module gate{.name = "blk.{}.ffn_gate_exps.weight", .shape = {experts, size, config.width}};
  GgufLayout::Module up{.name = "blk.{}.ffn_up_exps.weight", .shape = gate.shape};
  for (int64_t row = 0; row < 2 * experts * size; ++row) (row / size % 2 == 0 ? gate : up).rows.push_back(row);
  layout.modules["model.layers.{}.mlp.gate"] = {.name = "blk.{}.ffn_gate_inp", .stays_f32 = true};
  layout.parameters["model.layers.{}.mlp.experts.gate_up_proj"] = {gate, up};
  layout.parameters["model.layers.{}.mlp.experts.down_proj"] = {
      {.name = "blk.{}.ffn_down_exps.weight", .shape = {experts, config.width, size}}};
  return layout;
}

nlohmann::json from_gguf(GgufKeys& keys) {
  nlohmann::json config = transformer_from_gguf(keys);
  config["num_experts"] = keys.size("expert_count");
  config["num_experts_per_tok"] = keys.size("expert_used_count");
  config["moe_intermediate_size"] = keys.size("expert_feed_forward_length");
  config["norm_topk_prob"] = true;
  return config;
}

ModelSpec read(ConfigReader& file) {
  TransformerConfig config = read_transformer(file, {.vocabulary = 151936,
                                                     .context = 32768,
                                                     .layers = 24,
                                                     .kv_heads = 4,
                                                     .hidden_size = 2048,
                                                     .intermediate_size = 6144});
  config.qkv_bias = config.output_bias = file.flag("attention_bias", false);
  config.qk_norm = true;
  file.ignore("sliding_window");  // which does nothing without use_sliding_window
  if (file.flag("use_sliding_window", false)) config.windows.assign(config.layers, read_window(file, 4096));
  const Mixture mixture = read_mixture(file, config.layers);

  ModelSpec spec = transformer_model(config, std::bind_front(block, mixture), std::bind_front(gguf, mixture));
  const double coefficient = file.number("router_aux_loss_coef", 0.001);
  // Only then does transformers add the balancing loss.
  if (file.flag("output_router_logits", false) && std::ranges::count(mixture.is_dense, false) > 0) {
    spec.inherited_settings = [=](const SettingValues&) {
      return SettingValues{{"router_aux_loss_coef", coefficient}};
    };
  }
  return spec;
}

void derive_settings(SettingValues& run) {
  const auto fill_in = [&](const std::string& name, int64_t value) {
    if (setting_in<int64_t>(run, name) == 0) run[name] = value;
    return setting_in<int64_t>(run, name);
  };
  const int64_t experts = fill_in("experts", 8);
  const int64_t chosen = fill_in("experts_per_token", std::min<int64_t>(experts, 2));
  if (chosen > experts) refuse("experts_per_token ({}) cannot be more than experts ({})", chosen, experts);
  // A token then costs as much as in a dense model.
  fill_in("expert_hidden",
          std::min(round_up(ceil_div(setting_in<int64_t>(run, "hidden"), chosen), 64), kMaxExpertSize));
}

}  // namespace

Family qwen3_moe() {
  Family family = transformer_family("qwen3_moe", "Qwen3-MoE", "Qwen3MoeForCausalLM", read, {kGgufName, from_gguf});
  family.tokenizer_class = "Qwen2Tokenizer";
  family.settings.insert(
      family.settings.end(),
      {{"experts", "Qwen3-MoE", int64_t{0}, "Experts in each layer; by default 8", 1, op::Route::kMostExperts},
       {"experts_per_token", "Qwen3-MoE", int64_t{0}, "Experts that the router chooses for a token; by default 2", 1,
        op::Route::kMostChosen},
       {"expert_hidden", "Qwen3-MoE", int64_t{0},
        "Intermediate size of an expert; by default hidden / experts_per_token", 1, kMaxExpertSize}});
  family.derive_settings = [derive_dense = family.derive_settings](SettingValues& run) {
    derive_dense(run);
    derive_settings(run);
  };
  return family;
}

}  // namespace whelp::family
