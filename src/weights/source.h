#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <vector>

#include "io/safetensors.h"
#include "models/architecture.h"
#include "text/tokenizer.h"
#include "weights/weights.h"

// What a file format implements for ModelStore to open it. A format says how it names and lays out a parameter; the
// check of the tensors and the way to the device are the same for all.

namespace whelp {

/// Hugging Face's name for an output head that is not tied to the embedding.
constexpr const char* kHeadKey = "lm_head.weight";

/// Tensors under a format's own keys.
class TensorSource {
 public:
  struct Entry {
    std::string key;
    /// A float type stands for any, and for blocks.
    TensorType type;
  };
  /// As refusals name them.
  struct Names {
    /// The file that lists the tensors, quoted.
    std::string file;
    /// What describes the model, as in "config.json".
    std::string config;
  };

  TensorSource() = default;
  TensorSource(const TensorSource&) = delete;
  TensorSource& operator=(const TensorSource&) = delete;
  virtual ~TensorSource() = default;

  /// Refuses a tensor that is missing, does not fit, or is left over, and then what check_contents does.
  void check(std::span<const Parameter> parameters) const;

  /// One of the parameters that were checked.
  [[nodiscard]] virtual StoredWeight read(const Parameter& parameter) const = 0;
  /// The same elements in order, as the tensors that it has. That spares the copy which joins those of experts.
  [[nodiscard]] virtual std::vector<StoredWeight> read_parts(const Parameter& parameter) const {
    return {read(parameter)};
  }
  [[nodiscard]] virtual const Metadata& metadata() const = 0;

 private:
  [[nodiscard]] virtual Names names() const = 0;
  /// In order.
  [[nodiscard]] virtual std::vector<std::string> keys() const = 0;
  [[nodiscard]] virtual TensorType type(const std::string& key) const = 0;
  /// The tensors that it must have for a parameter.
  [[nodiscard]] virtual std::vector<Entry> entries_for(const Parameter& parameter) const = 0;

  /// Whether a tensor that no parameter claims is harmless.
  [[nodiscard]] virtual bool is_spare(const std::string& /*key*/, std::span<const Parameter> /*parameters*/) const {
    return false;
  }
  /// What the format promises beyond names and shapes.
  virtual void check_contents(std::span<const Parameter> /*parameters*/) const {}
};

/// A whole model.
class ModelSource : public TensorSource {
 public:
  /// In the form of Hugging Face's config.json.
  [[nodiscard]] virtual nlohmann::json config() const = 0;
  /// Where that is from, for a refusal.
  [[nodiscard]] virtual std::string config_origin() const = 0;
  [[nodiscard]] virtual std::unique_ptr<Tokenizer> tokenizer() const = 0;

  /// Before the check, a format learns here which model its config describes.
  virtual void expect(const Architecture& /*model*/) {}
  /// Those of the checked parameters that it has as blocks.
  [[nodiscard]] virtual BlockTypes block_types(std::span<const Parameter> /*parameters*/) const { return {}; }
  /// See Architecture::carries. They can be fetched as long as this lasts.
  [[nodiscard]] virtual std::vector<TensorToWrite> carried() const { return {}; }
};

/// A tensor of a file that outlasts it, to be written as it is.
TensorToWrite unchanged(const SafetensorsFile& file, const std::string& key);

/// Those of a map, such as SafetensorsFile::entries.
std::vector<std::string> keys_of(const auto& tensors) {
  std::vector<std::string> keys;
  keys.reserve(tensors.size());
  for (const auto& entry : tensors) keys.push_back(entry.first);
  return keys;
}

}  // namespace whelp
