#pragma once

#include <filesystem>
#include <memory>

#include "weights/source.h"

// A model as Hugging Face lays it out: config.json, the tokenizer's files, and one safetensors file or the shards that
// an index names.

namespace whelp {

constexpr const char* kConfigFile = "config.json";
constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kShardIndexFile = "model.safetensors.index.json";

/// Whether it is a folder with the one file or the index, or is a GGUF file.
bool has_model_weights(const std::filesystem::path& model);

/// Of a model that exists: its absolute path without links, but for a file's own name, by which its shards are found.
std::filesystem::path lasting_path(const std::filesystem::path& model);

/// Of a folder or a GGUF file. It needs no weights, nor a config of a family that whelp has.
std::unique_ptr<Tokenizer> load_model_tokenizer(const std::filesystem::path& model);

std::unique_ptr<ModelSource> open_model_folder(const std::filesystem::path& folder);

}  // namespace whelp
