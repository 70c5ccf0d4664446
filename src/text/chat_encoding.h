#pragma once

#include "text/chat_template.h"
#include "text/tokenizer.h"

// From a chat to tokens. Training and generation share it, so a model is asked as it was taught.

namespace whelp {

/// The tokenizer's own template, or else the default one, which needs a token in TokenRoles::ends.
ChatTemplate chat_template_of(const Tokenizer& tokenizer);

/// Only the template's own text gives special tokens. Offsets are in `chat.text`. Throws UnknownText.
Encoding encode_rendered(const RenderedChat& chat, const Tokenizer& tokenizer);

}  // namespace whelp
