#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/data_options.h"
#include "text/chat/message.h"

// The shapes that a row may have.

namespace whelp {

/// Lists them, for a refusal.
Phrase accepted_rows();

struct Row {
  enum class Kind : uint8_t { kDocument, kCompletion, kChat };

  Kind kind = Kind::kDocument;
  /// All that comes before a completion that is trained bare.
  std::string prompt;
  /// The document or the completion.
  std::string text;
  /// Of a chat.
  std::vector<ChatMessage> messages;
  /// A prompt and its completion, for a model with a chat template.
  std::vector<ChatMessage> as_chat;
  /// See ChatOptions.
  std::string variables_json;
  std::vector<std::string> unread_columns;
  /// Those that RowOptions::columns names for a key that a row can do without.
  std::vector<std::string> missing_columns;
};

/// Refuses what has no accepted shape. The caller adds where it was.
Row parse_row(std::string_view json, const RowOptions& options = {});

/// Whether a table with these plain keys for a header holds rows.
bool has_row_shape(std::span<const std::string> keys, const RowOptions& options);
Phrase unread_columns_notice(const std::set<std::string>& columns);

/// Keys are matched in lower case, and without spaces around them.
std::string plain_key(std::string_view name);
bool is_json(std::string_view text);

}  // namespace whelp
