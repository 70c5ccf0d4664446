#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "text/tokenizer.h"
#include "whelp/message.h"

namespace whelp {

/// Throws ContextExceeded for a text that is far over the limit, in memory that follows the limit. A text that passes
/// may still be up to twice too long.
void check_prompt_length(std::string_view text, const Tokenizer& tokenizer, std::optional<int64_t> most_tokens);
/// Likewise, for what shows before a chat is rendered.
void check_chat_length(std::span<const Message> messages, const Tokenizer& tokenizer, int64_t most_tokens);

}  // namespace whelp
