#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor_type.h"
#include "io/gguf_format.h"

// Writing version 3 of GGUF, the container that llama.cpp reads. What the keys and tensors mean is up to the caller.

namespace whelp {

/// Keys and their values, in the order that they were added. Readers insist on each key's type.
class GgufMetadata {
 public:
  void add_flag(std::string_view key, bool value);
  /// As a u32, so it refuses what does not fit in one.
  void add_count(std::string_view key, int64_t value);
  void add_float(std::string_view key, float value);
  void add_text(std::string_view key, std::string_view value);
  void add_flags(std::string_view key, const std::vector<bool>& values);
  void add_integers(std::string_view key, std::span<const int32_t> values);
  void add_floats(std::string_view key, std::span<const float> values);
  void add_texts(std::string_view key, std::span<const std::string> values);

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  void begin(std::string_view key, GgufKind kind);
  void begin_array(std::string_view key, GgufKind element, size_t count);

  int64_t size_ = 0;
  std::string bytes_;
};

struct GgufTensor {
  using Sink = std::function<void(std::span<const std::byte>)>;

  std::string name;
  /// Its shape is from the outermost dimension, as everywhere in whelp; the file lists them the other way round.
  TensorType type;
  /// Gives its bytes when their turn comes, in any number of parts, so that little is in memory at a time.
  std::function<void(const Sink&)> write;
};

/// Writes atomically.
void write_gguf(const std::filesystem::path& path, const GgufMetadata& metadata, std::span<const GgufTensor> tensors);

}  // namespace whelp
