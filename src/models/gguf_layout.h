#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/tensor_type.h"
#include "whelp/nn.h"

namespace whelp {

struct Parameter;

/// How llama.cpp wants a model: its metadata, and the name and form of each tensor. Loading undoes the same forms.
struct GgufLayout {
  /// What becomes of a module's weight and bias, or of one parameter.
  struct Module {
    std::string name;
    /// If not 0, the rows of each head of this size are interleaved. Hugging Face rotates row j of a head together with
    /// j + size / 2, and some of llama.cpp's architectures rotate 2j with 2j + 1.
    int64_t interleaved_head = 0;
    /// Added to each element, for a norm that scales by 1 + weight.
    float offset = 0;
    /// If not empty, the rows and the columns that it takes, in its own order. Columns run along the last dimension,
    /// and rows along all the others; a vector's elements are rows.
    std::vector<int64_t> rows, columns;
    /// If present, applied to each element, after the offset.
    std::function<float(float)> function;
    /// What undoes it.
    std::function<float(float)> inverse;
    /// If not empty, another shape for the same elements, from the outermost dimension.
    Shape shape;
    /// Like every vector, it is written in f32 whatever the matrices are.
    bool stays_f32 = false;

    /// For each of the tensor's rows, which of a parameter's `count` it is.
    [[nodiscard]] std::vector<int64_t> rows_taken(int64_t count) const;
    /// The tensor's. A matrix has a row for each output.
    [[nodiscard]] Shape shape_for(const Parameter& parameter) const;
  };
  /// A count is written as a u32.
  using Setting = std::variant<int64_t, float, bool, std::string, std::vector<int32_t>, std::vector<bool>>;

  /// With the keys that every architecture has.
  GgufLayout(std::string_view name, const nn::Sizes& sizes, int64_t intermediate_size);

  /// Replaces a key's value, or adds the key.
  void set(const std::string& key, Setting value);
  /// Those of a parameter, with their whole names. Fails for one that is not listed.
  [[nodiscard]] std::vector<Module> tensors_for(std::string_view parameter) const;

  /// general.architecture
  std::string architecture;
  /// Each key follows the architecture and a dot.
  std::vector<std::pair<std::string, Setting>> metadata;
  /// By Hugging Face's name. In both names, {} stands for the layer's index.
  std::map<std::string, Module> modules;
  /// Likewise by a parameter's whole name, which goes before its module's entry, and with the whole names of any number
  /// of tensors. A name with a layer's own index goes before one with {}.
  std::map<std::string, std::vector<Module>> parameters;
  /// Tensors that are not parameters.
  std::map<std::string, std::vector<double>> constants;
};

/// Refuses a model that has a `feature` which llama.cpp's code for the architecture lacks.
[[noreturn]] void refuse_gguf(std::string_view architecture, std::string_view feature);

}  // namespace whelp
