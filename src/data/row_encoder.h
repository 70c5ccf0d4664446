#pragma once

#include <optional>
#include <vector>

#include "data/rows.h"
#include "text/tokenizer.h"

namespace whelp {

struct EncodedRow {
  std::vector<int32_t> ids;
  /// The start and the end, in `ids`, of each stretch that is scored. None if the row has nothing to learn from.
  std::vector<int64_t> answers;
  bool is_chat = false;
};

/// Threads may share one.
class RowEncoder {
 public:
  RowEncoder(const Tokenizer& tokenizer, bool special_tokens);

  /// The caller adds to a refusal which row it was.
  [[nodiscard]] EncodedRow encode(const Row& row) const;

 private:
  [[nodiscard]] EncodedRow encode_text(const Row& row) const;
  [[nodiscard]] EncodedRow encode_chat(const Row& row) const;

  const Tokenizer& tokenizer_;
  bool special_tokens_;
  std::optional<ChatTemplate> template_;
  /// Why there is no template. It matters only if a chat comes.
  std::string no_template_;
};

}  // namespace whelp
