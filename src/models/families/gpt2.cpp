#include "models/families/gpt2.h"

#include <cmath>

#include "nn/layers.h"

namespace whelp {
namespace {

constexpr float kDeviation = 0.02F;

Value block(const Scope& scope, Value x, const Gpt2Config& config) {
  // The two projections into the residual stream start smaller, so that its variance does not grow with depth.
  const float residual_deviation = kDeviation / std::sqrt(2 * static_cast<float>(config.layers));
  const auto norm = [&](std::string_view name) { return layer_norm(scope / name, x, config.norm_epsilon); };

  const Value qkv = linear(scope / "attn.c_attn", norm("ln_1"), 3 * config.width, kDeviation);
  const Value mixed = causal_attention(scope / "attn", qkv, {.heads = config.heads, .dropout = config.dropout});
  x = x + dropout(linear(scope / "attn.c_proj", mixed, config.width, residual_deviation), config.dropout);

  const Value hidden = gelu(linear(scope / "mlp.c_fc", norm("ln_2"), 4 * config.width, kDeviation));
  return x + dropout(linear(scope / "mlp.c_proj", hidden, config.width, residual_deviation), config.dropout);
}

}  // namespace

Value Gpt2::logits(const Scope& root, Value tokens) const {
  const Scope scope = root / "transformer";
  const Value token_table = embedding_table(scope / "wte", config_.vocabulary, config_.width, kDeviation);
  const Value position_table = embedding_table(scope / "wpe", config_.context, config_.width, kDeviation);

  const Value words = embedding(token_table, tokens);
  Value x = checkpoint(dropout(words + embedding(position_table, scope.pass().positions), config_.dropout));
  for (int layer = 0; layer < config_.layers; ++layer) x = checkpoint(block(scope / "h" / layer, x, config_));
  x = layer_norm(scope / "ln_f", x, config_.norm_epsilon);
  if (config_.tied) return output_head(scope, x, token_table);
  return output_head(scope, x, embedding_table(root / "lm_head", config_.vocabulary, config_.width, kDeviation));
}

}  // namespace whelp
