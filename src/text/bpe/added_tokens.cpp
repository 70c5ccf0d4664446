#include "text/bpe/added_tokens.h"

#include <algorithm>
#include <span>

#include "text/bpe/passage.h"
#include "text/bpe/unicode.h"
#include "text/unicode/utf8.h"

namespace whelp::bpe {
namespace {

size_t pair_index(uint8_t before, uint8_t after) { return size_t{256} * before + after; }

char32_t character_at(std::string_view text, size_t at) { return first_character(text.substr(at)).code_point; }

bool stands_alone(std::string_view text, size_t begin, size_t end) {
  return (begin == 0 || !is_word_character(character_at(text, last_character_start(text.substr(0, begin))))) &&
         (end == text.size() || !is_word_character(character_at(text, end)));
}

size_t start_of_spaces(std::string_view text, size_t at, size_t floor) {
  while (at > floor) {
    const size_t previous = last_character_start(text.substr(0, at));
    if (category(character_at(text, previous)) != Category::kSpace) break;
    at = previous;
  }
  return at;
}

size_t end_of_spaces(std::string_view text, size_t at) {
  while (at < text.size()) {
    const auto [code_point, length] = first_character(text.substr(at));
    if (category(code_point) != Category::kSpace) break;
    at += length;
  }
  return at;
}

}  // namespace

AddedTokens::AddedTokens(const Spec& spec, bool normalized) {
  const NormalizerSpec normalizer = normalized ? spec.normalizer : NormalizerSpec{};
  const Rewrite rewrite{normalizer.prepends ? kMetaspace : "", normalizer.nfc, normalizer.marks_spaces};
  Rewriter rewriter(false);
  for (const AddedToken& token : spec.added) {
    if (token.normalized != normalized) continue;
    const std::string_view pattern = rewriter.apply({token.content}, rewrite).text;
    entries_.push_back({std::string(pattern), token});
    first_bytes_.set(static_cast<uint8_t>(pattern.front()));
    for (size_t at = 1; at < pattern.size(); ++at) touched_.set(pair_index(pattern[at - 1], pattern[at]));
    for (int other = 0; other < 256; ++other) {
      touched_.set(pair_index(pattern.back(), other));
      if (token.single_word) touched_.set(pair_index(other, pattern.front()));
    }
  }
  std::ranges::stable_sort(entries_, {}, &Entry::pattern);
}

bool AddedTokens::touches(char before, char after) const { return touched_[pair_index(before, after)]; }

const AddedTokens::Entry* AddedTokens::longest_at(std::string_view text) const {
  const Entry* longest = nullptr;
  std::span<const Entry> candidates = entries_;
  for (size_t at = 0; at < text.size() && !candidates.empty(); ++at) {
    const auto byte_at = [at](const Entry& entry) {
      return at < entry.pattern.size() ? static_cast<uint8_t>(entry.pattern[at]) : -1;
    };
    candidates = std::ranges::equal_range(candidates, int{static_cast<uint8_t>(text[at])}, {}, byte_at);
    if (!candidates.empty() && candidates.front().pattern.size() == at + 1) longest = &candidates.front();
  }
  return longest;
}

void AddedTokens::split(std::string_view text, const Permit& permit,
                        const std::function<void(const Piece&)>& on_piece) const {
  size_t done = 0;
  size_t stripped = 0;  // spares a run of spaces from being read again
  for (size_t at = 0; at < text.size() && !entries_.empty();) {
    const Entry* entry = first_bytes_[static_cast<uint8_t>(text[at])] ? longest_at(text.substr(at)) : nullptr;
    if (entry == nullptr) {
      ++at;
      continue;
    }
    const AddedToken& token = entry->token;
    size_t begin = at;
    at += entry->pattern.size();
    // The "▁" that the normalizer puts before a pattern is no part of the token's spelling.
    if (token.special && !permit(token.id, at - std::min(at - begin, token.content.size()), at)) continue;
    if (token.single_word && !stands_alone(text, begin, at)) continue;

    if (token.left_strip) begin = start_of_spaces(text, begin, done);
    if (done < begin) on_piece({done, begin, nullptr});
    done = at;
    if (token.right_strip) done = stripped = end_of_spaces(text, std::max(at, stripped));
    on_piece({begin, done, &token});
  }
  if (done < text.size()) on_piece({done, text.size(), nullptr});
}

}  // namespace whelp::bpe
