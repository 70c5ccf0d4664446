#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/token_chain.h"

namespace whelp {

/// A corpus as tokens, whatever the context. Copies share them.
struct Prepared {
  TokenChain tokens;
  /// Where each row ends in `tokens`. A text has none.
  std::span<const int64_t> row_ends;
  /// The start and the end in `tokens` of each stretch that is scored. Every row has one or more. A row that is scored
  /// from its very start is a document.
  std::span<const int64_t> answers;
  bool has_chats = false;
  /// What was changed or left out on the way.
  std::vector<std::string> notices;
  /// Of all that the views refer to.
  std::shared_ptr<const void> owner;

  [[nodiscard]] bool has_rows() const { return !row_ends.empty(); }
};

}  // namespace whelp
