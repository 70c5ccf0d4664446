#include "models/gguf_layout.h"

#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"

namespace whelp {

GgufLayout::GgufLayout(std::string_view name, const nn::Sizes& sizes, int64_t intermediate_size)
    : architecture(name),
      metadata{{"context_length", sizes.context},
               {"embedding_length", sizes.width},
               {"feed_forward_length", intermediate_size},
               {"block_count", sizes.layers},
               {"attention.head_count", sizes.heads}} {}

GgufLayout::Module GgufLayout::tensor_for(std::string_view parameter) const {
  const size_t last_dot = std::min(parameter.rfind('.'), parameter.size());
  std::string module;
  std::string layer;
  for (const auto letters : std::views::split(parameter.substr(0, last_dot), '.')) {
    const std::string part(letters.begin(), letters.end());
    const bool is_index = layer.empty() && part.find_first_not_of("0123456789") == std::string::npos;
    if (is_index) layer = part;
    module += (module.empty() ? "" : ".") + (is_index ? "{}" : part);
  }
  const auto found = modules.find(module);
  if (found == modules.end()) fail("the GGUF layout of {} lacks the module {}", architecture, quote(module));
  Module tensor = found->second;
  tensor.name = fmt::format(fmt::runtime(tensor.name), layer) + std::string(parameter.substr(last_dot));
  return tensor;
}

void refuse_gguf(std::string_view architecture, std::string_view feature) {
  refuse("llama.cpp cannot run a {} model with {}; {} keeps the model as it is", architecture, feature,
         option("format", "hf"));
}

}  // namespace whelp
