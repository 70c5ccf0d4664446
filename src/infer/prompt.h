#pragma once

#include <string>
#include <vector>

#include "text/tokenizer.h"
#include "whelp/generation.h"
#include "whelp/options.h"

namespace whelp {

/// What a generation starts from, and what ends it.
struct Prompt {
  /// One or more.
  std::vector<int32_t> tokens;
  std::vector<int32_t> ends;
  std::vector<std::string> stops;
  /// The chat ends in a message of the assistant, which the model goes on with.
  bool continues_message = false;
};

/// Refuses text that the tokenizer or the chat template does.
Prompt make_prompt(const GenerateOptions& options, const Tokenizer& tokenizer, const NoticeCallback& on_notice = {});

}  // namespace whelp
