#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Unicode as Hugging Face's tokenizers knows it: version 16 in its patterns, and version 9 in its normalizer.

namespace whelp::bpe {

/// A pattern's \p{L}, \p{N}, \s, and the rest.
enum class Category : uint8_t { kLetter, kNumber, kSpace, kOther };

Category category_beyond_ascii(char32_t code_point);

inline Category category(char32_t code_point) {
  if ((code_point | 0x20U) - 'a' < 26) return Category::kLetter;
  if (code_point == ' ' || code_point - '\t' < 5) return Category::kSpace;
  if (code_point - '0' < 10) return Category::kNumber;
  return code_point < 0x80 ? Category::kOther : category_beyond_ascii(code_point);
}

/// A pattern's \w.
bool is_word_character(char32_t code_point);

/// Whether NFC leaves it as it is, and never joins it to what comes before.
bool is_settled(char32_t code_point);
/// Of valid UTF-8.
std::string to_nfc(std::string_view text);

}  // namespace whelp::bpe
