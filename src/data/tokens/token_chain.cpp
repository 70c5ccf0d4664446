#include "data/tokens/token_chain.h"

#include <algorithm>
#include <utility>

namespace whelp {

TokenSpan TokenChain::Link::load(int64_t first, int64_t count, std::vector<uint8_t>& buffer) const {
  buffer.resize(std::min(count, end - first) * width);
  read(offset + (first - begin) * width, std::as_writable_bytes(std::span(buffer)));
  return {buffer, width};
}

TokenChain::TokenChain(TokenSpan ids) {
  const auto read = [all = std::as_bytes(ids.bytes())](int64_t offset, std::span<std::byte> bytes) {
    std::ranges::copy(all.subspan(offset, bytes.size()), bytes.begin());
  };
  append(read, 0, ids.size(), ids.width());
}

void TokenChain::append(Reader read, int64_t offset, int64_t count, int width) {
  if (count > 0) links_.push_back({std::move(read), offset, width, size(), size() + count});
}

TokenChain TokenChain::subspan(int64_t first, int64_t count) const {
  TokenChain part;
  for (const Link& link : links_) {
    const int64_t from = std::max(first, link.begin);
    const int64_t to = std::min(first + count, link.end);
    if (from < to) part.append(link.read, link.offset + (from - link.begin) * link.width, to - from, link.width);
  }
  return part;
}

void TokenChain::copy(int64_t first, std::span<int32_t> ids) const {
  std::vector<uint8_t> buffer;
  for (auto link = std::ranges::upper_bound(links_, first, {}, &Link::end); !ids.empty(); ++link) {
    const TokenSpan part = link->load(first, std::ssize(ids), buffer);
    const int64_t count = part.size();
    for (int64_t i = 0; i < count; ++i) ids[i] = part[i];
    ids = ids.subspan(count);
    first += count;
  }
}

void TokenChain::scan(const std::function<void(TokenSpan)>& on_block) const {
  constexpr int64_t kBlockTokens = 1 << 20;
  std::vector<uint8_t> buffer;
  for (const Link& link : links_) {
    for (int64_t first = link.begin; first < link.end; first += kBlockTokens) {
      on_block(link.load(first, kBlockTokens, buffer));
    }
  }
}

}  // namespace whelp
