#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "hub/cache.h"
#include "hub/settings.h"

// Models by name from the Hugging Face hub, kept in the cache that huggingface_hub uses.

namespace whelp {

enum class ModelFiles : uint8_t {
  /// The configurations, the tokenizer with its chat template, and the weights or else a PEFT adapter. An adapter's
  /// base model is not fetched.
  all,
  /// The tokenizer with its chat template, and the configurations, which name special tokens.
  tokenizer,
};

/// Gives `model` itself if that path exists. Otherwise it is a name on the hub, as in "org/name", "name" or
/// "org/name@revision", and the result is a folder in the cache that has the wanted files. With a tag, as in
/// "org/name:Q4_K_M", it is a GGUF file there.
std::filesystem::path locate_model(std::string_view model, ModelFiles wanted, const HubCallbacks& callbacks = {},
                                   const HubSettings& settings = HubSettings::from_environment());

/// The name that always gives what locate_model has given for this one.
std::string pinned_name(const HubName& name, const std::filesystem::path& located);

}  // namespace whelp
