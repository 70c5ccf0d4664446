#pragma once

#include <span>
#include <string>

#include "text/bpe/spec.h"

namespace whelp::bpe {

/// See Vocabulary::family. `tokens` are by id, with the added ones.
std::string gguf_pre_tokenizer(const Spec& spec, std::span<const std::string> tokens);

}  // namespace whelp::bpe
