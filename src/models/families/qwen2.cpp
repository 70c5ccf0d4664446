// Qwen2 and Qwen2.5: a Llama with biases on q, k and v.

#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

GgufLayout gguf(const TransformerConfig& config) { return transformer_gguf("qwen2", config); }

ModelSpec read(ConfigReader& file) {
  TransformerConfig config =
      read_transformer(file, {.vocabulary = 151936, .context = 32768, .intermediate_size = 22016});
  config.qkv_bias = true;
  file.ignore("sliding_window");  // which does nothing without use_sliding_window
  return transformer_model(config, pre_norm_block, gguf);
}

}  // namespace

Family qwen2() {
  Family family = transformer_family("qwen2", "Qwen2", "Qwen2ForCausalLM", read, {"qwen2", transformer_from_gguf});
  family.tokenizer_class = "Qwen2Tokenizer";
  return family;
}

}  // namespace whelp::family
