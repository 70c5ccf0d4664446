#pragma once

#include <string>
#include <string_view>

// The patterns of a tokenizer.json are Oniguruma's. PCRE2 would read most of them, but some with another meaning: its
// \s holds U+180E, its \p{Han} holds punctuation, and its {1,3}+ is possessive.

namespace whelp::bpe {

constexpr size_t kLongestPattern = 4096;

/// Three patterns for PCRE2. The last two tell where a text can be cut; by default, nowhere.
struct TranslatedPattern {
  std::string pattern;
  /// Matches any two characters that one attempt to match might read one after the other.
  std::string neighbours = "(?s:..)";
  /// Matches characters at which a match is sure to start, whatever follows.
  std::string openers = "(*FAIL)";
};

/// Of valid UTF-8. Refuses what it cannot translate exactly; the caller adds whose pattern it was.
TranslatedPattern translate_regex(std::string_view regex);
/// A pattern that matches just this text.
std::string escape_regex(std::string_view text);

}  // namespace whelp::bpe
