#include "text/unicode/utf8.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <functional>

namespace whelp {
namespace {

constexpr char32_t kReplacement = 0xfffd;
constexpr size_t kLongestCharacter = 4;

/// Whether more bytes could make these one character.
bool can_be_completed(std::string_view start) {
  // After any first byte, the second may be the lowest or else the highest continuation byte.
  return std::ranges::any_of(std::array{'\x80', '\xbf'}, [&](char filler) {
    std::string completed(start);
    completed.resize(kLongestCharacter, filler);
    return first_character(completed).length > start.size();
  });
}

}  // namespace

Character first_character(std::string_view text) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  if (bytes[0] < 0x80) return {bytes[0], 1};
  utf8proc_int32_t code_point = 0;
  const utf8proc_ssize_t length = utf8proc_iterate(bytes, std::ssize(text), &code_point);
  return length > 0 ? Character{static_cast<char32_t>(code_point), static_cast<size_t>(length)} : Character{};
}

size_t last_character_start(std::string_view text) {
  for (size_t length = 1; length <= std::min(text.size(), kLongestCharacter); ++length) {
    if (!continues_character(text[text.size() - length])) return text.size() - length;
  }
  return text.empty() ? 0 : text.size() - 1;
}

void append_utf8(std::string& text, char32_t code_point) {
  std::array<utf8proc_uint8_t, kLongestCharacter> bytes{};
  const utf8proc_ssize_t length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code_point), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), length);
}

std::optional<size_t> find_invalid_utf8(std::string_view text) {
  for (size_t offset = 0; offset < text.size();) {
    const size_t length =
        static_cast<unsigned char>(text[offset]) < 0x80 ? 1 : first_character(text.substr(offset)).length;
    if (length == 0) return offset;
    offset += length;
  }
  return std::nullopt;
}

TextPosition& TextPosition::advance(std::string_view text) {
  if (const size_t last = text.rfind('\n'); last != std::string_view::npos) {
    for (size_t at = text.find('\n'); at <= last; at = text.find('\n', at + 1)) ++line;
    column = 1;
    text.remove_prefix(last + 1);
  }
  column += std::ranges::count_if(text, std::not_fn(continues_character));
  return *this;
}

std::string format_as(TextPosition position) {
  return fmt::format("line {}, column {}", position.line, position.column);
}

std::string StreamDecoder::push(std::string_view bytes) {
  pending_ += bytes;
  std::string text;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    size_t length = first_character(rest).length;
    if (length > 0) {
      text += rest.substr(0, length);
    } else {
      // As Unicode recommends, one replacement stands for the longest run that could have begun a character.
      while (length < rest.size() && can_be_completed(rest.substr(0, length + 1))) ++length;
      if (length == rest.size()) break;
      append_utf8(text, kReplacement);
    }
    rest.remove_prefix(std::max<size_t>(length, 1));
  }
  pending_.erase(0, pending_.size() - rest.size());
  return text;
}

std::string StreamDecoder::finish() {
  std::string text;
  if (!pending_.empty()) append_utf8(text, kReplacement);
  pending_.clear();
  return text;
}

}  // namespace whelp
