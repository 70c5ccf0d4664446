#pragma once

#include <filesystem>

#include "models/architecture.h"
#include "text/tokenizer.h"
#include "weights/gguf_mix.h"
#include "weights/weights.h"
#include "whelp/options.h"

// A whole model as llama.cpp reads it. docs/export.md says what is kept.

namespace whelp {

/// Writes a model that has_gguf() atomically, with its matrices in `blocks`, or else in f16. `mix` names those, if any
/// does. Blocks that have their type already are kept. Refuses a model that llama.cpp would run differently. Gives the
/// bits for each weight.
double write_gguf_model(const std::filesystem::path& path, const Architecture& model, const Tokenizer& tokenizer,
                        const StoredWeights& read, const BlockTypes& blocks, const Mix* mix,
                        const NoticeCallback& on_notice = {});

}  // namespace whelp
