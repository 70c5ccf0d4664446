#include "text/bpe/words.h"

#include <bit>

#include "text/bpe/unicode.h"
#include "text/unicode/utf8.h"

namespace whelp::bpe {
namespace {

using enum Category;

struct Scanned {
  Category kind;
  /// Where the next character starts.
  size_t end;
};

inline Scanned scan(std::string_view text, size_t at) {
  const auto lead = static_cast<uint8_t>(text[at]);
  if (lead < 0x80) return {category(lead), at + 1};
  // The text is known to be valid, which first_character would check again.
  const int length = std::countl_one(lead);
  char32_t code_point = lead & (0x7fU >> length);
  for (int i = 1; i < length; ++i) code_point = code_point << 6 | (text[at + i] & 0x3f);
  return {category_beyond_ascii(code_point), at + length};
}

/// The end of the run of a category that starts at `at`.
inline size_t skip(std::string_view text, size_t at, Category kind, size_t most = SIZE_MAX) {
  for (; at < text.size() && most > 0; --most) {
    const Scanned next = scan(text, at);
    if (next.kind != kind) break;
    at = next.end;
  }
  return at;
}

bool is_line_end(char byte) { return byte == '\r' || byte == '\n'; }

/// 's|'t|'re|'ve|'m|'ll|'d, or 0.
size_t contraction(std::string_view text, bool any_case) {
  if (text[0] != '\'') return 0;
  if (constexpr std::string_view kLongS = "'\xc5\xbf"; any_case && text.starts_with(kLongS)) return kLongS.size();
  const auto letter = [&](size_t at) {
    return at < text.size() ? static_cast<char>(text[at] | (any_case ? 0x20 : 0)) : '\0';
  };
  switch (letter(1)) {
    case 's':
    case 't':
    case 'm':
    case 'd': return 2;
    case 'r':
    case 'v': return letter(2) == 'e' ? 3 : 0;
    case 'l': return letter(2) == 'l' ? 3 : 0;
    default: return 0;
  }
}

/// \s+(?!\S)|\s+, given where the spaces end: the last one is left to the word that follows.
size_t spaces(std::string_view text, size_t end) {
  const size_t last = last_character_start(text.substr(0, end));
  return end == text.size() || last == 0 ? end : last;
}

/// 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
size_t gpt2_word(std::string_view text) {
  if (const size_t length = contraction(text, false)) return length;
  const Scanned first = scan(text, text[0] == ' ' && text.size() > 1 ? 1 : 0);
  const size_t end = skip(text, first.end, first.kind);
  return first.kind == kSpace ? spaces(text, end) : end;
}

/// (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
size_t llama3_word(std::string_view text, size_t most_digits) {
  if (const size_t length = contraction(text, true)) return length;
  const Scanned first = scan(text, 0);
  if (first.kind == kLetter) return skip(text, first.end, kLetter);
  if (first.kind == kNumber) return skip(text, first.end, kNumber, most_digits - 1);
  if (first.end == text.size()) return first.end;

  const Scanned second = scan(text, first.end);
  if (second.kind == kLetter && !is_line_end(text[0])) return skip(text, second.end, kLetter);
  if (first.kind == kOther || (text[0] == ' ' && second.kind == kOther)) {
    size_t end = skip(text, first.end, kOther);
    while (end < text.size() && is_line_end(text[end])) ++end;
    return end;
  }
  const size_t end = skip(text, first.end, kSpace);
  const size_t line_end = text.substr(0, end).find_last_of("\r\n");
  return line_end == std::string_view::npos ? spaces(text, end) : line_end + 1;
}

}  // namespace

size_t first_word(std::string_view text, Pattern pattern) {
  return pattern == Pattern::kGpt2 ? gpt2_word(text) : llama3_word(text, pattern == Pattern::kLlama3 ? 3 : 1);
}

size_t first_digit_piece(std::string_view text, Digits digits) {
  if (digits == Digits::kKept) return text.size();
  size_t end = skip(text, 0, kNumber, digits == Digits::kEach ? 1 : SIZE_MAX);
  if (end > 0) return end;
  while (end < text.size()) {
    const Scanned next = scan(text, end);
    if (next.kind == kNumber) break;
    end = next.end;
  }
  return end;
}

bool always_splits(char32_t before, char32_t after) {
  const Category left = category(before);
  const Category right = category(after);
  if (left == kLetter || left == kNumber) return right == kSpace || right == kOther;
  return left == kOther && after == ' ';
}

}  // namespace whelp::bpe
