#include "text/bpe/byte_level.h"

#include <array>
#include <cstdint>

#include "text/unicode/utf8.h"

namespace whelp {
namespace {

constexpr std::array<char32_t, kByteValues> kCharacters = [] {
  std::array<char32_t, kByteValues> characters{};
  char32_t stand_in = 0x100;
  for (char32_t byte = 0; byte < kByteValues; ++byte) {
    const bool visible = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
    characters[byte] = visible ? byte : stand_in++;
  }
  return characters;
}();

/// By code point; −1 where there is none.
constexpr auto kBytes = [] {
  std::array<int16_t, kCharacters[0xad] + 1> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < kByteValues; ++byte) bytes[kCharacters[byte]] = static_cast<int16_t>(byte);
  return bytes;
}();

}  // namespace

std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) append_utf8(spelling, kCharacters[static_cast<uint8_t>(byte)]);
  return spelling;
}

std::optional<std::string> spelled_bytes(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const auto [code_point, length] = first_character(spelling);
    if (length == 0 || code_point >= kBytes.size() || kBytes[code_point] < 0) return std::nullopt;
    bytes += static_cast<char>(kBytes[code_point]);
    spelling.remove_prefix(length);
  }
  return bytes;
}

}  // namespace whelp
