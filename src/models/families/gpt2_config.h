#pragma once

#include <string_view>

#include "models/families/gpt2.h"
#include "whelp/options.h"

namespace whelp {

/// Reads Hugging Face's config.json, and refuses any setting with which transformers would compute something else.
/// `source` names the file in a refusal, and comes quoted.
Gpt2Config read_gpt2_config(const nlohmann::json& file, std::string_view source, const NoticeCallback& on_notice = {});

}  // namespace whelp
