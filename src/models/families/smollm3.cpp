// SmolLM3: a Llama in which some layers, every fourth as published, have no RoPE.

#include "core/error.h"
#include "io/json.h"
#include "models/config_values.h"
#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

/// llama.cpp knows no other.
constexpr int kUsualInterval = 4;

std::vector<bool> last_of_every(int interval, int layers) {
  std::vector<bool> marks(layers);
  for (int layer = 0; layer < layers; ++layer) marks[layer] = (layer + 1) % interval == 0;
  return marks;
}

/// Despite its name, no_rope_layers has a 1 for each layer that does have RoPE.
std::vector<bool> read_layers_without_rope(ConfigReader& file, int layers) {
  const int interval = file.size("no_rope_layer_interval", kUsualInterval);
  const nlohmann::json& listed = file.take("no_rope_layers");
  if (listed.is_null()) {
    check_range("no_rope_layer_interval", interval, kMaxLayers);
    return last_of_every(interval, layers);
  }
  const auto is_bit = [](const nlohmann::json& entry) { return entry == 0 || entry == 1; };
  if (!listed.is_array() || std::ssize(listed) < layers || !std::ranges::all_of(listed, is_bit)) {
    refuse("no_rope_layers must have a 0 or a 1 for each of the {} layers, but it is {}", layers, excerpt(listed));
  }
  std::vector<bool> marks(layers);
  for (int layer = 0; layer < layers; ++layer) marks[layer] = listed[layer] == 0;
  return marks;
}

GgufLayout gguf(const TransformerConfig& config) {
  if (config.without_rope != last_of_every(kUsualInterval, config.layers)) {
    refuse_gguf("smollm3", "no_rope_layers other than every fourth");
  }
  return transformer_gguf("smollm3", config, {.interleaved = true});
}

nlohmann::json from_gguf(GgufKeys& keys) {
  nlohmann::json config = transformer_from_gguf(keys);
  if (constexpr const char* kKey = "attention.rope_pattern"; !keys.at(kKey).is_null()) {
    config["no_rope_layers"] = keys.by_layer(keys.take(kKey));
  }
  return config;
}

ModelSpec read(ConfigReader& file) {
  TransformerConfig config = read_transformer(file, {.vocabulary = 128256,
                                                     .context = 32768,
                                                     .layers = 36,
                                                     .heads = 16,
                                                     .kv_heads = 4,
                                                     .hidden_size = 2048,
                                                     .intermediate_size = 11008,
                                                     .rope_theta = 2e6,
                                                     .tied = true});
  config.qkv_bias = config.output_bias = file.flag("attention_bias", false);
  config.mlp_bias = file.flag("mlp_bias", false);
  config.without_rope = read_layers_without_rope(file, config.layers);
  file.ignore("sliding_window");        // which does nothing without use_sliding_window
  file.write("pad_token_id", nullptr);  // transformers' default is an id of the published tokenizer
  return transformer_model(config, pre_norm_block, gguf);
}

}  // namespace

Family smollm3() {
  return transformer_family("smollm3", "SmolLM3", "SmolLM3ForCausalLM", read, {"smollm3", from_gguf});
}

}  // namespace whelp::family
