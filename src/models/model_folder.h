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

/// A folder whose config, tokenizer and weights have been found to agree. The weights are mapped, not yet read.
class ModelFolder {
 public:
  explicit ModelFolder(const std::filesystem::path& folder);

  [[nodiscard]] const Architecture& architecture() const { return *architecture_; }
  [[nodiscard]] const Tokenizer& tokenizer() const { return *tokenizer_; }
  [[nodiscard]] const Metadata& metadata() const { return weights_.metadata(); }

  /// The runtime has reserved a plan of this architecture.
  void load_weights(Runtime& runtime) const;

 private:
  struct StoredParameter {
    Parameter parameter;
    std::string key;
  };

  void match_weights();

  SafetensorsFile weights_;
  std::unique_ptr<Architecture> architecture_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::vector<StoredParameter> parameters_;
};

}  // namespace whelp
