#pragma once

#include <filesystem>
#include <string>

#include "formats/safetensors.h"
#include "models/architecture.h"
#include "models/weights.h"
#include "text/tokenizer.h"

// Writing the folders that ModelFolder opens.

namespace whelp {

/// kAdapterWeightsFile for a Lora, and otherwise kWeightsFile.
const char* weights_file_of(const Architecture& model);

/// Writes all of a folder but its weights. A Lora needs `base`, which is ModelFolder::base_name.
void describe_model(const std::filesystem::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                    const std::string& base = {});

/// Writes each file atomically, and the weights last, so a folder that has them is whole. Creates the folder if need
/// be. A Lora is saved as an adapter.
void save_model_folder(const std::filesystem::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                       const WeightSource& weight_of, const Metadata& metadata = {}, const std::string& base = {});
void save_model_folder(const std::filesystem::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                       const Runtime& runtime, const Metadata& metadata = {}, const std::string& base = {});

}  // namespace whelp
