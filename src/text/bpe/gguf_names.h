#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>

#include "text/bpe/spec.h"

namespace whelp::bpe {

/// See Vocabulary::family. `tokens` are by id, with the added ones.
std::string gguf_pre_tokenizer(const Spec& spec, std::span<const std::string> tokens);

/// What such a name stands for in a byte-level BPE.
struct GgufSplitting {
  /// As in tokenizer.json.
  nlohmann::json pre_tokenizer;
  /// With it, llama.cpp also puts the BOS token before a text unless the file says otherwise.
  bool ignore_merges = false;
};
/// Nothing for a name that whelp does not know.
std::optional<GgufSplitting> gguf_splitting(std::string_view name);

}  // namespace whelp::bpe
