#pragma once

#include <functional>
#include <iosfwd>
#include <memory>
#include <span>
#include <vector>

#include "text/tokens.h"

namespace whelp {

/// A view of token ids that lie in one place or in several, such as the mapped shards of a corpus.
class TokenChain {
 public:
  using Opener = std::function<std::shared_ptr<std::istream>()>;

  TokenChain() = default;
  TokenChain(TokenSpan ids) { append(ids); }  // NOLINT(*-explicit-*): a span is a chain of one link

  /// If the ids are mapped, `open` gives their file, and they start at its byte `offset`.
  void append(TokenSpan ids, Opener open = {}, int64_t offset = 0);

  [[nodiscard]] int64_t size() const { return links_.empty() ? 0 : links_.back().end; }
  [[nodiscard]] TokenChain subspan(int64_t first, int64_t count) const;
  void copy(int64_t first, std::span<int32_t> ids) const;
  /// Shows all ids in blocks. It reads the files, because mapped pages would stay with the process once touched.
  void scan(const std::function<void(TokenSpan)>& on_block) const;

 private:
  struct Link {
    TokenSpan ids;
    /// In the chain.
    int64_t end = 0;
    Opener open;
    int64_t offset = 0;

    [[nodiscard]] int64_t begin() const { return end - ids.size(); }
  };

  std::vector<Link> links_;
};

}  // namespace whelp
