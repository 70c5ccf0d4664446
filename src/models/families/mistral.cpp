// Mistral: a Llama that may have a sliding window in every layer.

#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

GgufLayout gguf(const TransformerConfig& config) {
  return transformer_gguf("llama", config, {.rope_scaling = true, .any_head_size = true, .interleaved = true});
}

ModelSpec read(ConfigReader& file) {
  TransformerConfig config =
      read_transformer(file, {.vocabulary = 32000, .context = 131072, .kv_heads = 8, .intermediate_size = 14336});
  const int window = read_window(file, 4096);
  if (file.file().contains("layer_types")) {  // transformers then takes it for a Ministral
    config.windows = read_windows(file, config.layers, window, [&](int /*layer*/) { return window != 0; });
  } else {
    config.windows.assign(config.layers, window);
  }
  return transformer_model(config, pre_norm_block, gguf);
}

}  // namespace

Family mistral() { return transformer_family("mistral", "Mistral", "MistralForCausalLM", read); }

}  // namespace whelp::family
