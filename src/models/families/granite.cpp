// Granite 3: a Llama with constant factors on its embedding, its attention scores, its branches and its logits.

#include <cmath>

#include "core/error.h"
#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

double read_factor(ConfigReader& file, const char* key, double otherwise = 1) {
  const double factor = file.number(key, otherwise);
  if (!(factor > 0 && std::isnormal(static_cast<float>(factor)))) refuse("{} must be above 0, not {}", key, factor);
  return factor;
}

GgufLayout gguf(const TransformerConfig& config) {
  GgufLayout layout = transformer_gguf("granite", config, {.biases = true, .interleaved = true});
  layout.metadata.insert(layout.metadata.end(), {{"embedding_scale", static_cast<float>(config.embedding_scale)},
                                                 {"attention.scale", static_cast<float>(config.attention_scale)},
                                                 {"residual_scale", static_cast<float>(config.residual_scale)},
                                                 {"logit_scale", static_cast<float>(1 / config.logit_scale)}});
  return layout;
}

nlohmann::json from_gguf(GgufKeys& keys) {
  nlohmann::json config = transformer_from_gguf(keys);
  config["embedding_multiplier"] = keys.number("embedding_scale", 1);
  config["attention_multiplier"] = keys.number("attention.scale", 1 / std::sqrt(config["head_dim"].get<double>()));
  config["residual_multiplier"] = keys.number("residual_scale", 1);
  config["logits_scaling"] = keys.number("logit_scale");
  return config;
}

ModelSpec read(ConfigReader& file) {
  TransformerConfig config = read_transformer(file, {.vocabulary = 32000, .context = 2048, .intermediate_size = 11008});
  config.qkv_bias = config.output_bias = file.flag("attention_bias", false);
  config.mlp_bias = file.flag("mlp_bias", false);
  config.embedding_scale = read_factor(file, "embedding_multiplier");
  // It takes the place of 1 / sqrt(head size), and transformers' default of 1 would train badly.
  config.attention_scale =
      read_factor(file, "attention_multiplier", file.from_scratch() ? 1 / std::sqrt(config.head_size) : 1);
  config.residual_scale = read_factor(file, "residual_multiplier");
  config.logit_scale = 1 / read_factor(file, "logits_scaling");
  return transformer_model(config, pre_norm_block, gguf);
}

}  // namespace

Family granite() {
  return transformer_family("granite", "Granite", "GraniteForCausalLM", read, {"granite", from_gguf});
}

}  // namespace whelp::family
