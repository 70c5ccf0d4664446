// Mistral: a Llama that may have a sliding window in every layer.

#include "models/families/shared/mistral.h"

namespace whelp::family {

Family mistral() {
  Family family = transformer_family("mistral", "Mistral", "MistralForCausalLM", [](ConfigReader& file) {
    return read_mistral(file, file.file().contains("layer_types"));
  });
  family.multimodal = mistral3();
  return family;
}

}  // namespace whelp::family
