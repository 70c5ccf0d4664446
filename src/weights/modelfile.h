#pragma once

#include <filesystem>
#include <optional>

#include "text/tokenizer.h"
#include "whelp/options.h"

namespace whelp {

/// Writes beside a GGUF file what `ollama create` needs: the chat template in Go's syntax, the stop tokens and the
/// sampling settings. It replaces only what it wrote for the same file and nobody has edited. Gives the path, or says
/// in a notice why there is none. With a `base`, the file is an adapter of that.
std::optional<std::filesystem::path> write_modelfile(const std::filesystem::path& gguf, const Tokenizer& tokenizer,
                                                     const NoticeCallback& on_notice = {},
                                                     const std::filesystem::path& base = {});

}  // namespace whelp
