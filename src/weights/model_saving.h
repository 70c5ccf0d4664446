#pragma once

#include <filesystem>
#include <string>

#include "io/safetensors.h"
#include "models/architecture.h"
#include "text/tokenizer.h"
#include "weights/weights.h"

// Writing the folders that ModelStore opens.

namespace whelp {

/// kAdapterWeightsFile for a model with LoRA, and otherwise kWeightsFile.
const char* weights_file_of(const Architecture& model);

struct SaveOptions {
  Metadata metadata;
  /// An adapter needs it: ModelStore::base_name.
  std::string base;
  DType dtype = DType::f32;
  /// See write_safetensors.
  WorkQueue* queue = nullptr;
  /// Those of the model that it came from: ModelStore::carried. An adapter has none.
  std::vector<TensorToWrite> carried;
};

/// Writes all of a folder but its weights.
void describe_model(const std::filesystem::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                    const SaveOptions& options = {});

/// The type of the weights, by a config.json that describe_model wrote.
DType described_dtype(const nlohmann::json& config);

/// Writes each file atomically, and the weights last, so a folder that has them is whole. Creates the folder if need
/// be. Of a model with LoRA, only the adapter is saved.
void save_model_folder(const std::filesystem::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                       const WeightReader& weight_of, const SaveOptions& options = {});
void save_model_folder(const std::filesystem::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                       const Runtime& runtime, const SaveOptions& options = {});

}  // namespace whelp
