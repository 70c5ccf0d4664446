#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "models/architecture.h"
#include "weights/weights.h"

// LoRA as llama.cpp reads it, of a model that has_gguf().

namespace whelp {

/// The names of adapted matrices whose factors llama.cpp would load and never apply. They must be merged into the base.
std::set<std::string> matrices_to_merge(const Architecture& model);

/// Writes all other factors, atomically and in f32.
void write_gguf_adapter(const std::filesystem::path& path, const Architecture& model, const WeightReader& read);

}  // namespace whelp
