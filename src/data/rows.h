#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat_template.h"

// The shapes that a row may have.

namespace whelp {

constexpr std::string_view kAcceptedRows =
    "a row has 'text'; or 'prompt' and 'completion'; or 'messages', each with 'role' and 'content'; or Alpaca's "
    "'instruction', 'output' and perhaps 'input'; or ShareGPT's 'conversations', each with 'from' and 'value'";

struct Row {
  enum class Kind : uint8_t { kDocument, kCompletion, kChat };

  Kind kind = Kind::kDocument;
  std::string prompt;
  /// The document or the completion.
  std::string text;
  std::vector<ChatMessage> messages;
  /// The assistant's turns, from the first on, that belong to the prompt and are not scored.
  size_t given_answers = 0;
  /// See ChatOptions.
  std::string variables_json;
};

/// Refuses what has no accepted shape. The caller adds where it was.
Row parse_row(std::string_view json);

bool is_json(std::string_view text);

/// Keys and roles are matched in lower case, and without spaces around them.
std::string plain_key(std::string_view name);
/// All that a row with these plain keys may use; none if it has no accepted shape.
std::vector<std::string_view> keys_of_shape(std::span<const std::string> keys);
/// Whether a table's column of this name holds JSON.
bool holds_list(std::string_view key);

}  // namespace whelp
