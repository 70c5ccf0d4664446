// Qwen3: a Llama with an RMSNorm on each head's queries and keys.

#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

GgufLayout gguf(const TransformerConfig& config) { return transformer_gguf("qwen3", config, {.any_head_size = true}); }

ModelSpec read(ConfigReader& file) {
  TransformerConfig config =
      read_transformer(file, {.vocabulary = 151936, .context = 32768, .intermediate_size = 22016, .head_size = 128});
  config.qkv_bias = config.output_bias = file.flag("attention_bias", false);
  config.qk_norm = true;
  file.ignore("sliding_window");  // which does nothing without use_sliding_window
  return transformer_model(config, pre_norm_block, gguf);
}

}  // namespace

Family qwen3() {
  Family family = transformer_family("qwen3", "Qwen3", "Qwen3ForCausalLM", read, {"qwen3", transformer_from_gguf});
  family.tokenizer_class = "Qwen2Tokenizer";
  return family;
}

}  // namespace whelp::family
