#pragma once

#include <functional>
#include <span>
#include <vector>

#include "text/tokens.h"

namespace whelp {

/// A view of token ids that lie in one place or in several, such as the shards of a corpus. Files are read, and not
/// mapped: a mapping keeps every page that was touched, and kills the process if its file shrinks.
class TokenChain {
 public:
  /// Fills a buffer with the bytes at an offset, or throws. Threads may share one.
  using Reader = std::function<void(int64_t offset, std::span<std::byte> bytes)>;

  TokenChain() = default;
  TokenChain(TokenSpan ids);  // NOLINT(*-explicit-*): a span is a chain of one link

  /// Adds `count` ids of `width` bytes each, which start at the reader's `offset`.
  void append(Reader read, int64_t offset, int64_t count, int width);

  [[nodiscard]] int64_t size() const { return links_.empty() ? 0 : links_.back().end; }
  [[nodiscard]] TokenChain subspan(int64_t first, int64_t count) const;
  void copy(int64_t first, std::span<int32_t> ids) const;
  /// Shows all ids in blocks.
  void scan(const std::function<void(TokenSpan)>& on_block) const;

 private:
  struct Link {
    Reader read;
    int64_t offset = 0;
    int width = 1;
    /// In the chain.
    int64_t begin = 0;
    int64_t end = 0;

    /// Reads into `buffer` the ids from the chain's `first` on: `count`, or as many as the link has.
    TokenSpan load(int64_t first, int64_t count, std::vector<uint8_t>& buffer) const;
  };

  std::vector<Link> links_;
};

}  // namespace whelp
