#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/host_tensor.h"
#include "io/files.h"
#include "io/gguf_format.h"

namespace whelp {

/// Whether it is a regular file that begins as GGUF does, or is named so.
bool is_gguf_file(const std::filesystem::path& path);

/// A file in version 2 or 3 of GGUF, with its other shards if it is the first of several. It is mapped, and every
/// count, size and offset in it has been checked. What the keys and tensors mean is up to the caller.
class GgufFile {
 public:
  /// A key's value, as the file spells it.
  struct Value {
    /// Of a list, that of its elements.
    GgufKind kind = GgufKind::u8;
    bool is_list = false;
    int64_t count = 1;
    std::string_view bytes;
  };

  explicit GgufFile(const std::filesystem::path& path);

  /// Its path, quoted.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::map<std::string_view, Value>& values() const { return values_; }
  /// Their shapes go from the outermost dimension, as everywhere in whelp.
  [[nodiscard]] const std::map<std::string, TensorView>& tensors() const { return tensors_; }

  // Each gives nothing for a key that is absent, and refuses a value of another kind.
  [[nodiscard]] std::optional<bool> flag(std::string_view key) const;
  /// From 0 to 2³¹ − 1.
  [[nodiscard]] std::optional<int32_t> count(std::string_view key) const;
  /// In UTF-8.
  [[nodiscard]] std::optional<std::string_view> text(std::string_view key) const;
  /// Any bytes.
  [[nodiscard]] std::vector<std::string_view> texts(std::string_view key) const;
  [[nodiscard]] std::vector<double> numbers(std::string_view key) const;
  /// Null if it is absent. Refuses a long list, and a number that is not finite.
  [[nodiscard]] nlohmann::json setting(std::string_view key) const;

 private:
  /// Adds its tensors, and gives its keys.
  std::map<std::string_view, Value> open_shard(const std::filesystem::path& path);
  void open_other_shards(const std::filesystem::path& first);
  [[noreturn]] void refuse_value(std::string_view key, std::string_view wanted) const;

  std::string name_;
  std::vector<MappedFile> shards_;
  std::map<std::string_view, Value> values_;
  std::map<std::string, TensorView> tensors_;
};

}  // namespace whelp
