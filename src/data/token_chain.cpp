#include "data/token_chain.h"

#include <algorithm>
#include <istream>
#include <utility>

namespace whelp {

void TokenChain::append(TokenSpan ids, Opener open, int64_t offset) {
  if (ids.size() > 0) links_.push_back({ids, size() + ids.size(), std::move(open), offset});
}

TokenChain TokenChain::subspan(int64_t first, int64_t count) const {
  TokenChain part;
  for (const Link& link : links_) {
    const int64_t from = std::max(first, link.begin()) - link.begin();
    const int64_t to = std::min(first + count, link.end) - link.begin();
    if (from < to) part.append(link.ids.subspan(from, to - from), link.open, link.offset + from * link.ids.width());
  }
  return part;
}

void TokenChain::copy(int64_t first, std::span<int32_t> ids) const {
  auto link = std::ranges::upper_bound(links_, first, {}, &Link::end);
  for (int64_t done = 0; done < std::ssize(ids); ++link) {
    const int64_t shift = first - link->begin();
    for (const int64_t end = std::min(std::ssize(ids), link->end - first); done < end; ++done) {
      ids[done] = link->ids[shift + done];
    }
  }
}

void TokenChain::scan(const std::function<void(TokenSpan)>& on_block) const {
  constexpr int64_t kBlockTokens = 1 << 20;
  std::vector<uint8_t> bytes;
  for (const Link& link : links_) {
    const std::shared_ptr<std::istream> file = link.open ? link.open() : nullptr;
    if (file) file->seekg(link.offset);
    for (int64_t first = 0; first < link.ids.size(); first += kBlockTokens) {
      const TokenSpan mapped = link.ids.subspan(first, std::min(kBlockTokens, link.ids.size() - first));
      bytes.resize(file ? mapped.bytes().size() : 0);
      const bool was_read = file && file->read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
      on_block(was_read ? TokenSpan(bytes, mapped.width()) : mapped);
    }
  }
}

}  // namespace whelp
