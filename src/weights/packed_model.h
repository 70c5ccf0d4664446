#pragma once

#include <filesystem>
#include <memory>

#include "models/architecture.h"
#include "weights/source.h"

// A whole model in one safetensors file, with its low-bit matrices as packed codes. docs/bdh.md has the layout.

namespace whelp {

/// Writes atomically. Refuses a weight that is not finite.
void write_packed_model(const std::filesystem::path& path, const Architecture& model, const Tokenizer& tokenizer,
                        const WeightReader& weight_of);

/// Refuses any other file, and one of a newer version. Its check refuses a value that no writer gives, and a wrong
/// checksum.
std::unique_ptr<ModelSource> open_packed_model(const std::filesystem::path& path);

}  // namespace whelp
