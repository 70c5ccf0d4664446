// Llama, and what is published as one: SmolLM2 and TinyLlama.

#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

GgufLayout gguf(const TransformerConfig& config) {
  return transformer_gguf("llama", config,
                          {.rope_scaling = true, .biases = true, .any_head_size = true, .interleaved = true});
}

ModelSpec read(ConfigReader& file) {
  TransformerConfig config = read_transformer(file, {.vocabulary = 32000, .context = 2048, .intermediate_size = 11008});
  config.qkv_bias = config.output_bias = file.flag("attention_bias", false);
  config.mlp_bias = file.flag("mlp_bias", false);
  return transformer_model(config, pre_norm_block, gguf);
}

}  // namespace

Family llama() {
  Family family = transformer_family("llama", "Llama", "LlamaForCausalLM", read, {"llama", transformer_from_gguf});
  family.presets.namesakes = {{"smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct"}};
  return family;
}

}  // namespace whelp::family
