// Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: a Llama with q, k and v in one matrix, and gate and up in another.

#include <algorithm>

#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

GgufLayout gguf(TransformerConfig config) {
  // llama.cpp chooses LongRoPE's factors by the size of its cache, and not by the text. So it gets the short ones only.
  if (const auto* scaling = std::get_if<Rope::Long>(&config.rope.scaling)) {
    config.context = std::min(config.context, scaling->original_context);
  }
  return transformer_gguf("phi3", config);
}

nlohmann::json from_gguf(GgufKeys& keys) {
  keys.take("attention.sliding_window");  // which llama.cpp ignores
  keys.take("context_length");
  return transformer_from_gguf(keys);
}

ModelSpec read(ConfigReader& file) {
  TransformerConfig config = read_transformer(file, {.vocabulary = 32064,
                                                     .context = kPhiContext,
                                                     .hidden_size = 3072,
                                                     .intermediate_size = 8192,
                                                     .norm_epsilon = 1e-5F,
                                                     .rope_as_in_phi = true});
  config.fused_projections = true;
  config.windows.assign(config.layers, read_window(file, 0));
  file.expect("resid_pdrop", {0});
  file.ignore("auto_map");              // the checkpoints name code from before transformers had the class
  file.write("pad_token_id", nullptr);  // transformers' default is an id of the published tokenizer
  return transformer_model(config, pre_norm_block, gguf);
}

}  // namespace

Family phi3() { return transformer_family("phi3", "Phi-3", "Phi3ForCausalLM", read, {"phi3", from_gguf}); }

}  // namespace whelp::family
