#include "models/gguf_layout.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "graph/graph.h"
#include "io/messages.h"

namespace whelp {
namespace {

/// A parameter's name with {} in the place of its first index, which is that of its layer.
struct NamePattern {
  explicit NamePattern(std::string_view name) {
    for (const auto letters : std::views::split(name, '.')) {
      const std::string part(letters.begin(), letters.end());
      const bool is_index = layer.empty() && part.find_first_not_of("0123456789") == std::string::npos;
      if (is_index) layer = part;
      text += (text.empty() ? "" : ".") + (is_index ? "{}" : part);
    }
  }

  std::string text, layer;
};

}  // namespace

std::vector<int64_t> GgufLayout::Module::rows_taken(int64_t count) const {
  std::vector<int64_t> taken = rows;
  if (rows.empty()) {
    taken.resize(count);
    std::iota(taken.begin(), taken.end(), 0);
  }
  if (const int64_t head = interleaved_head; head != 0) {
    for (int64_t& row : taken) row += (row % head) / 2 + (row % 2) * (head / 2) - row % head;
  }
  return taken;
}

Shape GgufLayout::Module::shape_for(const Parameter& parameter) const {
  Shape own = parameter.shape;
  if (parameter.hidden == HiddenLayout::inputs_by_outputs) std::ranges::reverse(own);
  if (!rows.empty()) own = own.size() == 1 ? Shape{std::ssize(rows)} : Shape{std::ssize(rows), own.back()};
  if (!columns.empty()) own.back() = std::ssize(columns);
  if (shape.empty()) return own;
  const TensorType taken{DType::f32, own};
  const TensorType wanted{DType::f32, shape};
  if (taken.elements() != wanted.elements()) fail("{} is {}, which cannot become {}", name, taken, wanted);
  return shape;
}

GgufLayout::GgufLayout(std::string_view name, const nn::Sizes& sizes, int64_t intermediate_size)
    : architecture(name),
      metadata{{"context_length", sizes.context},
               {"embedding_length", sizes.width},
               {"feed_forward_length", intermediate_size},
               {"block_count", sizes.layers},
               {"attention.head_count", sizes.heads}} {}

void GgufLayout::set(const std::string& key, Setting value) {
  std::erase_if(metadata, [&](const auto& entry) { return entry.first == key; });
  metadata.emplace_back(key, std::move(value));
}

std::vector<GgufLayout::Module> GgufLayout::tensors_for(std::string_view parameter) const {
  const NamePattern pattern(parameter);
  auto own = parameters.find(std::string(parameter));
  if (own == parameters.end()) own = parameters.find(pattern.text);
  std::vector<Module> tensors;
  if (own != parameters.end()) {
    tensors = own->second;
  } else {
    const size_t last_dot = std::min(pattern.text.rfind('.'), pattern.text.size());
    const auto module = modules.find(pattern.text.substr(0, last_dot));
    if (module == modules.end()) fail("the GGUF layout of {} lacks {}", architecture, quote(pattern.text));
    tensors.emplace_back(module->second).name += pattern.text.substr(last_dot);
  }
  for (Module& tensor : tensors) tensor.name = fmt::format(fmt::runtime(tensor.name), pattern.layer);
  return tensors;
}

void refuse_gguf(std::string_view architecture, std::string_view feature) {
  refuse("llama.cpp cannot run a {} model with {}; {} keeps the model as it is", architecture, feature,
         option("format", "hf"));
}

}  // namespace whelp
