#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "io/gguf_file.h"
#include "models/gguf_layout.h"

namespace whelp {

/// A GGUF file as a family reads its config from it. Keys are named without the architecture in front.
///
/// Nothing in the file goes unnoticed: `check` wants each key and constant to be what the resulting model would write
/// itself, unless the family has *taken* it.
class GgufKeys {
 public:
  /// The file outlasts it.
  explicit GgufKeys(const GgufFile& file);

  [[nodiscard]] const std::string& architecture() const { return architecture_; }
  /// The rows of the embedding.
  [[nodiscard]] int64_t vocabulary() const;

  /// Null if it is absent.
  [[nodiscard]] const nlohmann::json& at(std::string_view key) const;
  // Without `otherwise`, these refuse a key that is absent.
  /// Of a list with an entry for each layer, the largest.
  [[nodiscard]] int size(const char* key, std::optional<int> otherwise = {}) const;
  /// From such a list, or from one value for all. A flag counts as 0 or 1.
  [[nodiscard]] std::vector<int> by_layer(const char* key, std::optional<int> otherwise = {}) const;
  [[nodiscard]] double number(const char* key, std::optional<double> otherwise = {}) const;

  [[nodiscard]] bool has_tensor(const std::string& name) const { return file_->tensors().contains(name); }
  /// Whether any block has it, as in "attn_q.bias".
  [[nodiscard]] bool has_in_a_block(std::string_view name) const;
  /// A short vector of numbers above 0 that is no parameter; empty if it is absent.
  [[nodiscard]] std::vector<double> constant(const std::string& name) const;

  /// The family answers for this key or constant, whatever the model would write.
  const char* take(const char* key) { return taken_.emplace(key).first->c_str(); }
  /// Nothing computes with the tensors whose names begin so.
  void leave_out(std::string start) { left_out_.push_back(std::move(start)); }

  /// Refuses by name what the model of this layout does not follow.
  void check(const GgufLayout& layout) const;
  /// Whether a tensor needs no parameter in that model.
  [[nodiscard]] bool is_spare(const std::string& tensor, const GgufLayout& layout) const;

 private:
  [[nodiscard]] int size_in(const char* key, const nlohmann::json& value) const;
  [[noreturn]] void refuse_value(std::string_view key) const;

  const GgufFile* file_;
  std::string architecture_;
  nlohmann::json values_ = nlohmann::json::object();
  std::set<std::string> taken_;
  std::vector<std::string> left_out_;
};

}  // namespace whelp
