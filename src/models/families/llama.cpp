#include "models/families/llama.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/rotation.h"
#include "nn/layers.h"

namespace whelp {
namespace {

constexpr float kDeviation = 0.02F;

Value projection(const Scope& scope, Value x, int64_t outputs, bool bias) {
  return linear(scope, x, outputs, kDeviation, {.bias = bias, .layout = HiddenLayout::outputs_by_inputs});
}

Value self_attention(const Scope& scope, Value x, const LlamaConfig& config) {
  const RotaryHeads heads{config.heads, config.key_heads, rotary_frequencies(config),
                          config.head_norms ? std::optional(config.norm_epsilon) : std::nullopt};
  const Value qkv = rotary_qkv(scope, x, heads, kDeviation, config.qkv_bias);
  const Value mixed =
      causal_attention(scope, qkv, {config.heads, config.attention_dropout, config.heads / config.key_heads});
  return projection(scope / "o_proj", mixed, config.width, config.output_bias);
}

Value mlp(const Scope& scope, Value x, const LlamaConfig& config) {
  const Value hidden = swiglu(scope, x, config.hidden, kDeviation, config.mlp_bias);
  return projection(scope / "down_proj", hidden, config.width, config.mlp_bias);
}

Value block(const Scope& scope, Value x, const LlamaConfig& config) {
  const auto norm = [&](std::string_view name) { return rms_norm(scope / name, x, config.norm_epsilon); };
  x = x + self_attention(scope / "self_attn", norm("input_layernorm"), config);
  return x + mlp(scope / "mlp", norm("post_attention_layernorm"), config);
}

}  // namespace

std::vector<double> rotary_frequencies(const LlamaConfig& config) {
  std::vector<double> frequencies = geometric_frequencies(config.head_size / 2, config.rope_theta);
  if (!config.rope_scaling) return frequencies;
  const auto [factor, low, high, context] = *config.rope_scaling;
  for (double& frequency : frequencies) {
    const double turns = frequency * static_cast<double>(context) / (2 * std::numbers::pi);
    frequency *= std::lerp(1 / factor, 1.0, std::clamp((turns - low) / (high - low), 0.0, 1.0));
  }
  return frequencies;
}

Value Llama::logits(const Scope& root, Value tokens) const {
  const Scope scope = root / "model";
  const auto table = [&](const Scope& place) {
    return embedding_table(place, config_.vocabulary, config_.width, kDeviation);
  };
  const Value token_table = table(scope / "embed_tokens");

  Value x = checkpoint(embedding(token_table, tokens));
  for (int layer = 0; layer < config_.layers; ++layer) x = checkpoint(block(scope / "layers" / layer, x, config_));
  x = rms_norm(scope / "norm", x, config_.norm_epsilon);
  return output_head(scope, x, config_.tied ? token_table : table(root / "lm_head"));
}

}  // namespace whelp
