#include "text/bpe/passage.h"

#include <algorithm>

#include "text/bpe/unicode.h"
#include "text/unicode/utf8.h"

namespace whelp::bpe {
namespace {

/// The end of the run of characters from `at` that are all settled, or all not.
size_t skip(std::string_view text, size_t at, bool settled) {
  while (at < text.size()) {
    if (settled && static_cast<uint8_t>(text[at]) < 0x80) {
      ++at;
      continue;
    }
    const auto [code_point, length] = first_character(text.substr(at));
    if (is_settled(code_point) != settled) break;
    at += length;
  }
  return at;
}

}  // namespace

Passage Rewriter::apply(const Passage& passage, const Rewrite& rewrite) {
  const std::string_view text = passage.text;
  size_t unsettled = rewrite.nfc ? skip(text, 0, true) : text.size();
  if (unsettled == text.size() && rewrite.prefix.empty() && !rewrite.marks_spaces) return passage;

  text_.clear();
  origins_.clear();
  put(rewrite.prefix, passage.origin(0));
  size_t done = 0;
  while (unsettled < text.size()) {
    // What is not settled may join the character before it, unless that is a space.
    size_t begin = done + last_character_start(text.substr(done, unsettled - done));
    if (text[begin] == ' ') ++begin;
    copy(passage.part(done, begin), rewrite.marks_spaces);
    done = skip(text, unsettled, false);
    const Passage cluster = passage.part(begin, done);
    if (const std::string composed = to_nfc(cluster.text); composed == cluster.text) {
      copy(cluster, false);
    } else {
      put(composed, cluster.origin(0));
    }
    unsettled = skip(text, done, true);
  }
  copy(passage.part(done, text.size()), rewrite.marks_spaces);
  return {text_, 0, locates_ ? origins_.data() : nullptr};
}

void Rewriter::put(std::string_view bytes, size_t origin) {
  text_ += bytes;
  if (locates_) origins_.resize(text_.size(), origin);
}

void Rewriter::copy(const Passage& passage, bool marks_spaces) {
  const std::string_view text = passage.text;
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t space = marks_spaces ? std::min(text.find(' ', at), text.size()) : text.size();
    text_ += text.substr(at, space - at);
    for (; locates_ && at < space; ++at) origins_.push_back(passage.origin(at));
    at = space;
    if (at < text.size()) put(kMetaspace, passage.origin(at));
  }
}

}  // namespace whelp::bpe
