#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/gguf_file.h"

namespace whelp {

/// All that a GGUF file holds, in forms that are easy to compare. A single value is a list of one.
struct GgufReader {
  struct Tensor {
    /// From the innermost, as the file has them.
    Shape sizes;
    uint32_t type = 0;
    std::vector<float> values;
  };

  explicit GgufReader(const std::filesystem::path& path) {
    const GgufFile file(path);
    for (const auto& [name, value] : file.values()) {
      const std::string key(name);
      if (value.kind == GgufKind::flag) {
        numbers[key].assign(value.bytes.begin(), value.bytes.end());
      } else if (value.kind != GgufKind::text) {
        numbers[key] = file.numbers(key);
      } else {
        const std::vector<std::string_view> all = value.is_list ? file.texts(key) : std::vector{*file.text(key)};
        texts[key].assign(all.begin(), all.end());
      }
    }
    for (const auto& [name, view] : file.tensors()) {
      const std::vector<double> values = view.to(DType::f32).values();
      const Shape& shape = view.type.shape;
      tensors[name] = {{shape.rbegin(), shape.rend()}, gguf_number(view.type.dtype), {values.begin(), values.end()}};
    }
  }

  std::map<std::string, std::vector<double>> numbers;
  std::map<std::string, std::vector<std::string>> texts;
  std::map<std::string, Tensor> tensors;
};

}  // namespace whelp
