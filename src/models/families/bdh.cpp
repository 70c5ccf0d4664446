#include "models/families/bdh.h"

#include "nn/layers.h"
#include "nn/neuron_layers.h"

namespace whelp {
namespace {

constexpr float kDeviation = 0.02F;

/// All layers share them.
struct Weights {
  Value encoder, encoder_v, decoder;
};

Value norm(Value x) { return layer_norm(x, {}, {}); }

Value layer(const Scope& scope, Value x, const Weights& weights, const BdhConfig& config) {
  const Value excitation = excite(scope, x, weights.encoder, config.heads);
  const Value recalled = cast(norm(recall(scope, excitation, x, config.heads)), x.dtype());
  const Value y = relu_gate(excitation, excite_fired(scope, recalled, weights.encoder_v, excitation), config.dropout);
  return norm(x + norm(read_out(scope, y, weights.decoder)));
}

}  // namespace

Value Bdh::logits(const Scope& root, Value tokens) const {
  const NeuronSizes sizes{config_.heads, config_.neurons, config_.width};
  const Value table = embedding_table(root / "embed", config_.vocabulary, config_.width, kDeviation);
  const Weights weights{encoder_matrix(root / "encoder", sizes, kDeviation, config_.encoder),
                        encoder_matrix(root / "encoder_v", sizes, kDeviation, config_.encoder_v),
                        decoder_matrix(root / "decoder", sizes, kDeviation, config_.decoder)};
  const Value head = transposed_table(root / "lm_head", config_.vocabulary, config_.width, kDeviation);

  Value x = checkpoint(norm(embedding(table, tokens)));
  for (int index = 0; index < config_.layers; ++index) x = checkpoint(layer(root / index, x, weights, config_));
  return output_head(root, x, head);
}

}  // namespace whelp
