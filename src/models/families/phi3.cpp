// Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: a Llama with q, k and v in one matrix, and gate and up in another.

#include "core/error.h"
#include "io/messages.h"
#include "models/config_values.h"
#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

/// Once a sequence outgrows the original context, LongRoPE rotates all of it anew, its first tokens too. No KV cache
/// can follow that, so the model ends there. Its config keeps the longer context, which sets the attention factor.
void keep_to_original_context(ConfigReader& file, TransformerConfig& config, int64_t original) {
  if (file.settings().contains("context") && config.context > original) {
    refuse("context is {}, but whelp runs a model with longrope only within its original_max_position_embeddings, {}",
           config.context, original);
  }
  const int64_t longest = read_size(file.file(), "max_position_embeddings", kPhiContext);
  file.write("max_position_embeddings", longest);
  if (longest > original) {
    notify(file.on_notice(), "the model's context is {} tokens here, not {}: whelp lacks the long factors of longrope",
           original, longest);
  }
  config.context = std::min(config.context, original);
}

GgufLayout gguf(const TransformerConfig& config) { return transformer_gguf("phi3", config); }

ModelSpec read(ConfigReader& file) {
  TransformerConfig config = read_transformer(file, {.vocabulary = 32064,
                                                     .context = kPhiContext,
                                                     .hidden_size = 3072,
                                                     .intermediate_size = 8192,
                                                     .norm_epsilon = 1e-5F,
                                                     .rope_as_in_phi = true});
  config.fused_projections = true;
  if (const auto* scaling = std::get_if<Rope::Long>(&config.rope.scaling)) {
    keep_to_original_context(file, config, scaling->original_context);
  }
  config.windows.assign(config.layers, read_window(file, 0));
  file.expect("resid_pdrop", {0});
  file.ignore("auto_map");              // the checkpoints name code from before transformers had the class
  file.write("pad_token_id", nullptr);  // transformers' default is an id of the published tokenizer
  return transformer_model(config, pre_norm_block, gguf);
}

}  // namespace

Family phi3() { return transformer_family("phi3", "Phi-3", "Phi3ForCausalLM", read); }

}  // namespace whelp::family
