#pragma once

#include <optional>
#include <vector>

#include "data/rows/rows.h"
#include "text/chat/format.h"
#include "text/tokenizer.h"

namespace whelp {

/// One example to train on.
struct EncodedRow {
  std::vector<int32_t> ids;
  /// The start and the end, in `ids`, of each stretch that is labelled.
  std::vector<int64_t> answers;
  bool is_chat = false;
};

/// All that becomes of a row.
struct RowReading {
  /// Several if the template shows an answer whole only while it is the last. None if the row is skipped.
  std::vector<EncodedRow> examples;
  /// Why there is no example, as in "it has no answer".
  std::string skipped;
  /// Of the content that is read, whatever the file's format, the row's shape and the tokenizer. Copies share it.
  uint64_t hash = 0;
  std::vector<std::string> unread_columns;
  /// What else was changed or left out, in words that are the same for every row.
  std::vector<Phrase> notices;
  /// See Tokenizer::lost_bytes.
  int64_t lost_bytes = 0;
};

/// The one path from a row to ids and labels. Threads may share one.
class RowEncoder {
 public:
  RowEncoder(const Tokenizer& tokenizer, bool special_tokens, RowOptions options = {});

  /// From a row as a JSON object. Throws UnknownText. The caller adds to a refusal which row it was.
  [[nodiscard]] RowReading read(std::string_view json) const;
  /// All that decides a reading besides the row and the tokenizer's vocabulary, for the key of a cache.
  [[nodiscard]] std::string cache_key() const;

 private:
  void add_text(const Row& row, RowReading& reading) const;
  void add_chat(std::vector<ChatMessage> messages, std::string_view variables_json, RowReading& reading) const;
  /// How many bytes at the end of a text spell an EOS token, and perhaps white space after it.
  [[nodiscard]] size_t spelled_end(std::string_view text) const;

  const Tokenizer& tokenizer_;
  bool special_tokens_;
  RowOptions options_;
  std::optional<ChatFormat> chat_;
  /// The special tokens that end a text or a turn.
  std::vector<std::string> ends_;
  /// Why there is no template. It matters only if a chat comes.
  Phrase no_template_;
};

}  // namespace whelp
