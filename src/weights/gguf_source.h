#pragma once

#include <filesystem>
#include <memory>

#include "weights/source.h"

namespace whelp {

/// A model as llama.cpp has it: one file, or the first of its shards. Its matrices keep their blocks.
std::unique_ptr<ModelSource> open_gguf_model(const std::filesystem::path& path);

}  // namespace whelp
