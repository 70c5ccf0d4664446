#pragma once

#include <string_view>

#include "models/families/llama.h"

namespace whelp {

/// Whether a config.json's model_type is "llama", "qwen2" or "qwen3".
bool is_llama_family(const nlohmann::json& file);

/// Reads Hugging Face's config.json, and refuses any setting with which transformers would compute something else.
/// `source` names the file in a refusal, and comes quoted.
LlamaConfig read_llama_config(const nlohmann::json& file, std::string_view source);

}  // namespace whelp
