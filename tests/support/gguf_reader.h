#pragma once

#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "core/small_floats.h"
#include "core/tensor_type.h"
#include "io/files.h"

namespace whelp {

/// Reads back what write_gguf wrote. A single value is a list of one.
class GgufReader {
 public:
  struct Tensor {
    /// From the innermost, as the file has them.
    Shape sizes;
    uint32_t type = 0;
    std::vector<float> values;
  };

  explicit GgufReader(const std::filesystem::path& path) : bytes_(read_file(path)) {
    const auto tensor_count = next<int64_t>();
    for (auto keys = next<int64_t>(); keys > 0; --keys) {
      const std::string key = text();
      read_value(key, next<uint32_t>());
    }
    std::map<std::string, int64_t> offsets;
    for (int64_t i = 0; i < tensor_count; ++i) {
      const std::string name = text();
      Tensor& tensor = tensors[name];
      tensor.sizes.resize(next<uint32_t>());
      for (int64_t& size : tensor.sizes) size = next<int64_t>();
      tensor.type = next<uint32_t>();
      offsets[name] = next<int64_t>();
    }
    const int64_t data = round_up(at_, int64_t{32});
    for (auto& [name, tensor] : tensors) {
      at_ = data + offsets[name];
      read_values(tensor);
    }
  }

  std::map<std::string, std::vector<double>> numbers;
  std::map<std::string, std::vector<std::string>> texts;
  std::map<std::string, Tensor> tensors;

 private:
  template <typename T>
  T next() {
    if (at_ + int64_t{sizeof(T)} > std::ssize(bytes_)) throw std::out_of_range("the file ends early");
    T value{};
    std::memcpy(&value, bytes_.data() + at_, sizeof(T));
    at_ += sizeof(T);
    return value;
  }

  std::string text() {
    const auto length = next<int64_t>();
    at_ += length;
    return bytes_.substr(at_ - length, length);
  }

  void read_value(const std::string& key, uint32_t kind) {
    int64_t count = 1;
    if (kind == 9) {
      kind = next<uint32_t>();
      count = next<int64_t>();
    }
    for (; count > 0; --count) {
      switch (kind) {
        case 4: numbers[key].push_back(next<uint32_t>()); break;
        case 5: numbers[key].push_back(next<int32_t>()); break;
        case 6: numbers[key].push_back(next<float>()); break;
        case 7: numbers[key].push_back(next<uint8_t>()); break;
        default: texts[key].push_back(text());
      }
    }
  }

  void read_values(Tensor& tensor) {
    float scale = 0;
    for (int64_t i = 0; i < TensorType{DType::f32, tensor.sizes}.elements(); ++i) {
      if (tensor.type == 8) {
        if (i % 32 == 0) scale = next<F16>().value();
        tensor.values.push_back(scale * static_cast<float>(next<int8_t>()));
      } else {
        tensor.values.push_back(tensor.type == 1 ? next<F16>().value() : next<float>());
      }
    }
  }

  std::string bytes_;
  /// Past the magic and the version.
  int64_t at_ = 8;
};

}  // namespace whelp
