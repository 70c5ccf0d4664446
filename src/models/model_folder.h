#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "device/runtime.h"
#include "formats/safetensors.h"
#include "models/architecture.h"
#include "text/tokenizer.h"

// A model as Hugging Face lays it out: config.json, tokenizer.json, tokenizer_config.json and model.safetensors.

namespace whelp {

constexpr const char* kConfigFile = "config.json";
constexpr const char* kWeightsFile = "model.safetensors";

/// Writes each file atomically, and the weights last, so a folder that has them is whole. Creates the folder if need
/// be.
void save_model_folder(const std::filesystem::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                       const Runtime& runtime, const Metadata& metadata = {});

/// A folder, or a packed model's one file, whose config, tokenizer and weights have been found to agree. The weights
/// are mapped, not copied.
class ModelFolder {
 public:
  explicit ModelFolder(const std::filesystem::path& path);

  [[nodiscard]] const Architecture& architecture() const { return *architecture_; }
  [[nodiscard]] const Tokenizer& tokenizer() const { return *tokenizer_; }
  [[nodiscard]] const Metadata& metadata() const { return weights_.metadata(); }
  /// It has only the codes of its low-bit matrices, so it runs with CodeSource::variables and cannot be trained.
  [[nodiscard]] bool is_packed() const;

  /// The runtime has reserved a plan of this architecture.
  void load_weights(Runtime& runtime) const;
  /// In the parameter's own shape. A packed model has none for a low-bit matrix.
  [[nodiscard]] HostTensor weight(const Parameter& parameter) const;

 private:
  void match_weights() const;

  SafetensorsFile weights_;
  std::unique_ptr<Architecture> architecture_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::vector<Parameter> parameters_;
};

}  // namespace whelp
