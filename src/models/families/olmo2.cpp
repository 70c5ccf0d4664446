// OLMo 2: a Llama with an RMSNorm after each branch instead of before it, and one on the queries and on the keys.

#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

/// The norms span all the heads at once, where those of self_attention's qk_norm take each head by itself.
nn::Value attention(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& config) {
  const int64_t kv_size = config.kv_heads * config.head_size;
  nn::Value queries = projection(scope / "q_proj", x, config.heads * config.head_size, config.qkv_bias);
  nn::Value keys = projection(scope / "k_proj", x, kv_size, config.qkv_bias);
  const nn::Value values = projection(scope / "v_proj", x, kv_size, config.qkv_bias);
  queries = nn::rms_norm(scope / "q_norm", queries, config.norm_epsilon);
  keys = nn::rms_norm(scope / "k_norm", keys, config.norm_epsilon);
  const nn::Value mixed = nn::causal_attention(scope, queries, keys, values, attention_options(config));
  return nn::named(scope, projection(scope / "o_proj", mixed, config.width, config.output_bias));
}

nn::Value block(const nn::Scope& scope, nn::Value x, const TransformerConfig& config, int /*layer*/) {
  const nn::Value attended = attention(scope / "self_attn", x, config);
  x = x + nn::rms_norm(scope / "post_attention_layernorm", attended, config.norm_epsilon);
  const nn::Value transformed = gated_mlp(scope / "mlp", x, config);
  return x + nn::rms_norm(scope / "post_feedforward_layernorm", transformed, config.norm_epsilon);
}

GgufLayout gguf(const TransformerConfig& config) {
  GgufLayout layout = transformer_gguf("olmo2", config);
  layout.modules["model.layers.{}.post_attention_layernorm"] = {"blk.{}.post_attention_norm"};
  layout.modules["model.layers.{}.post_feedforward_layernorm"] = {"blk.{}.post_ffw_norm"};
  return layout;
}

ModelSpec read(ConfigReader& file) {
  TransformerConfig config =
      read_transformer(file, {.vocabulary = 50304, .context = 2048, .intermediate_size = 11008, .norm_epsilon = 1e-5F});
  config.qkv_bias = config.output_bias = file.flag("attention_bias", false);
  // For a tokenizer with no padding token. Without the key, transformers would pad with token 1, and not train it.
  file.write("pad_token_id", nullptr);
  return transformer_model(config, block, gguf);
}

}  // namespace

Family olmo2() {
  return transformer_family("olmo2", "OLMo 2", "Olmo2ForCausalLM", read, {"olmo2", transformer_from_gguf});
}

}  // namespace whelp::family
