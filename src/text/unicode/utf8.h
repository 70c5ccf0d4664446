#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace whelp {

struct Character {
  char32_t code_point = 0;
  /// In bytes; 0 if they are not UTF-8.
  size_t length = 0;
};

/// No character starts with such a byte.
constexpr bool continues_character(char byte) { return (byte & 0xc0) == 0x80; }

/// Reads the start of a text that is not empty.
Character first_character(std::string_view text);
/// Where the last character starts, whole or not; 0 in an empty text.
size_t last_character_start(std::string_view text);
void append_utf8(std::string& text, char32_t code_point);

/// The offset of the first byte that is not part of a valid character.
std::optional<size_t> find_invalid_utf8(std::string_view text);

/// Where a text has got to, as an editor shows it.
struct TextPosition {
  int64_t line = 1;
  int64_t column = 1;

  TextPosition& advance(std::string_view text);
};

/// As in "line 3, column 14".
std::string format_as(TextPosition position);

/// Turns bytes that arrive in pieces into valid UTF-8. A character comes out only when it is whole; what can never be
/// one becomes U+FFFD.
class StreamDecoder {
 public:
  std::string push(std::string_view bytes);
  /// At the end, a character that is still incomplete is invalid.
  std::string finish();

 private:
  std::string pending_;
};

}  // namespace whelp
