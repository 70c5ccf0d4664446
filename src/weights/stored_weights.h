#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "io/safetensors.h"

namespace whelp {

constexpr const char* kConfigFile = "config.json";
constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kShardIndexFile = "model.safetensors.index.json";

/// The tensors of a model's folder, mapped, from one file or from the shards that an index names.
class StoredWeights {
 public:
  /// Whether a folder has either.
  static bool are_in(const std::filesystem::path& folder);

  explicit StoredWeights(const std::filesystem::path& folder);

  /// Of the first file.
  [[nodiscard]] const Metadata& metadata() const { return files_.front().metadata(); }

  /// Refuses a tensor that is missing, does not fit, or is left over.
  void check(std::span<const Parameter> parameters) const;
  /// As it lies in its file.
  [[nodiscard]] TensorView view(const Parameter& parameter) const;

 private:
  void open_shards(const std::filesystem::path& folder);
  [[nodiscard]] std::string key_of(const std::string& name) const;
  [[nodiscard]] const SafetensorsFile& file_of(const std::string& key) const { return files_[places_.at(key)]; }

  /// The one file or the index, quoted.
  std::string source_;
  std::vector<SafetensorsFile> files_;
  /// Each key's index in files_.
  std::map<std::string, size_t> places_;
};

/// Refuses a tensor that is not of a float type or not of this shape, which the file `config` calls for.
void check_stored_type(const SafetensorsFile& file, const std::string& key, const Shape& shape,
                       std::string_view config);

}  // namespace whelp
