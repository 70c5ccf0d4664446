#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "whelp/nn.h"

namespace whelp {

/// How llama.cpp wants a model: its metadata, and the name and form of each tensor.
struct GgufLayout {
  /// What becomes of a module's weight and bias.
  struct Module {
    std::string name;
    /// If not 0, the rows of each head of this size are interleaved. Hugging Face rotates row j of a head together with
    /// j + size / 2, and some of llama.cpp's architectures rotate 2j with 2j + 1.
    int64_t interleaved_head = 0;
    /// Added to each element, for a norm that scales by 1 + weight.
    float offset = 0;
  };

  /// With the keys that every architecture has.
  GgufLayout(std::string_view name, const nn::Sizes& sizes, int64_t intermediate_size);

  /// Of a parameter, with the tensor's whole name. Fails for one whose module is not listed.
  [[nodiscard]] Module tensor_for(std::string_view parameter) const;

  /// general.architecture
  std::string architecture;
  /// Each key follows the architecture and a dot. A count is written as a u32.
  std::vector<std::pair<std::string, std::variant<int64_t, float, std::string>>> metadata;
  /// By Hugging Face's name. In both names, {} stands for the layer's index.
  std::map<std::string, Module> modules;
  /// Tensors that are not parameters.
  std::map<std::string, std::vector<double>> constants;
};

/// Refuses a model that has a `feature` which llama.cpp's code for the architecture lacks.
[[noreturn]] void refuse_gguf(std::string_view architecture, std::string_view feature);

}  // namespace whelp
