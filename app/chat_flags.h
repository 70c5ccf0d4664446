#pragma once

#include "commands.h"
#include "whelp/generation.h"

// The flags that set up a chat, for `chat` and `generate --chat`.

namespace whelp::app {

/// Adds --system, --tools and --chat-template-kwargs.
std::vector<Flag> with_chat_flags(std::vector<Flag> flags);
/// Gives the options the system message and the template's variables.
void open_chat(GenerateOptions& options, const Arguments& arguments);

}  // namespace whelp::app
