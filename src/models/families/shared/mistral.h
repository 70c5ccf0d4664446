#pragma once

#include "models/families/shared/transformer.h"

namespace whelp {

/// Mistral Small 3 and Ministral 3 are published with a vision tower.
inline Multimodal mistral3() {
  return {.model_type = "mistral3", .towers = {"vision_tower", "multi_modal_projector"}, .nests_head = true};
}

/// Mistral and Ministral: a Llama with a sliding window in the layers that layer_types names, or else in all.
/// transformers takes a Mistral that has the key for a Ministral, so it is written only if `lists_layers`.
inline ModelSpec read_mistral(ConfigReader& file, bool lists_layers) {
  TransformerConfig config =
      read_transformer(file, {.vocabulary = 32000, .context = 131072, .kv_heads = 8, .intermediate_size = 14336});
  const int window = read_window(file, 4096);
  if (lists_layers) {
    config.windows = read_windows(file, config.layers, window, [&](int /*layer*/) { return window != 0; });
  } else {
    config.windows.assign(config.layers, window);
  }
  return transformer_model(config, pre_norm_block, [](const TransformerConfig& own) {
    return transformer_gguf("llama", own, {.rope_scaling = true, .any_head_size = true, .interleaved = true});
  });
}

}  // namespace whelp
