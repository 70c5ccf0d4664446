#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include "io/safetensors.h"
#include "models/architecture.h"
#include "text/tokenizer.h"
#include "weights/weights.h"

// A whole model in one safetensors file, with its low-bit matrices as packed codes. docs/bdh.md has the layout.

namespace whelp {

/// Writes atomically. Refuses a weight that is not finite.
void write_packed_model(const std::filesystem::path& path, const Architecture& model, const Tokenizer& tokenizer,
                        const WeightSource& weight_of);

bool is_packed_model(const SafetensorsFile& file);

/// Refuses a file of a newer version, so it comes before the rest.
nlohmann::json packed_config(const SafetensorsFile& file);
std::unique_ptr<Tokenizer> packed_tokenizer(const SafetensorsFile& file);

/// Refuses a file that lacks a tensor or has one too many, a wrong shape, a value that no writer gives, or a wrong
/// checksum.
void check_packed_tensors(const SafetensorsFile& file, std::span<const Parameter> parameters);

/// From a file that has been checked.
PackedMatrix read_packed_matrix(const SafetensorsFile& file, const Parameter& parameter);

}  // namespace whelp
