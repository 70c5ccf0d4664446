#pragma once

#include <filesystem>

#include "io/gguf.h"
#include "models/architecture.h"
#include "text/tokenizer.h"
#include "weights/weights.h"
#include "whelp/options.h"

// A whole model as llama.cpp reads it. docs/export.md says what is kept.

namespace whelp {

/// Writes a model that has_gguf() atomically, with its matrices in f16 or q8_0. Refuses one that llama.cpp would run
/// differently.
void write_gguf_model(const std::filesystem::path& path, const Architecture& model, const Tokenizer& tokenizer,
                      const WeightReader& weight_of, GgufType matrices, const NoticeCallback& on_notice = {});

}  // namespace whelp
