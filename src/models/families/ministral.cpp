// Ministral: a Mistral whose layer_types say which layers have the sliding window.

#include "models/families/shared/mistral.h"

namespace whelp::family {

Family ministral() {
  return transformer_family("ministral", "Ministral", "MinistralForCausalLM",
                            [](ConfigReader& file) { return read_mistral(file, true); });
}

}  // namespace whelp::family
