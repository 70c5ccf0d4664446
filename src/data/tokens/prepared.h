#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/tokens/token_chain.h"
#include "whelp/phrase.h"

namespace whelp {

/// A corpus as tokens, whatever the context. Copies share them.
struct Prepared {
  TokenChain tokens;
  /// Where each row ends in `tokens`. A text has none. One row of a file may have become several here.
  std::span<const int64_t> row_ends;
  /// For each, the hash of the file's row. See RowReading::hash.
  std::span<const uint64_t> row_hashes;
  /// The start and the end in `tokens` of each stretch of labels. Every row has one or more. A row that is labelled
  /// from its very start is a document.
  std::span<const int64_t> answers;
  bool has_chats = false;
  /// Some prompts went through no template.
  bool has_bare_prompts = false;
  /// The rows that the files have, and those of them that have nothing to learn from: in all, and by cause.
  int64_t source_rows = 0;
  int64_t skipped_rows = 0;
  std::map<std::string, int64_t> skips;
  /// What was changed or left out on the way.
  std::vector<Phrase> notices;
  /// Of all that the views refer to.
  std::shared_ptr<const void> owner;

  [[nodiscard]] bool has_rows() const { return !row_ends.empty(); }
};

}  // namespace whelp
