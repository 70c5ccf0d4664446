#pragma once

#include "text/chat/template.h"
#include "text/tokenizer.h"

// Between a tokenizer and a chat template.

namespace whelp {

/// The `given` Jinja, or else the tokenizer's own template, or else the default one, which needs an EOS token.
ChatTemplate chat_template_of(const Tokenizer& tokenizer, const std::optional<std::string>& given = std::nullopt);

/// Of the special tokens, a message may spell only the `ordinary_tokens`. Offsets are in `chat.text`. Throws
/// UnknownText.
Encoding encode_rendered(const RenderedChat& chat, const Tokenizer& tokenizer,
                         std::span<const int32_t> ordinary_tokens = {});

}  // namespace whelp
