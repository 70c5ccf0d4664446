#pragma once

#include <optional>
#include <string_view>

#include "text/tokenizer.h"

namespace whelp {

/// Throws ContextExceeded for a text that is far over the limit, in memory that follows the limit. A text that passes
/// may still be up to twice too long.
void check_prompt_length(std::string_view text, const Tokenizer& tokenizer, std::optional<int64_t> most_tokens);

}  // namespace whelp
