#pragma once

#include <optional>
#include <string>
#include <string_view>

// GPT-2's way to write bytes as visible characters: those visible in Latin-1 as they are, the rest from U+0100 on.

namespace whelp {

constexpr int kByteValues = 256;

std::string spell_bytes(std::string_view bytes);
/// Nothing if a character stands for no byte.
std::optional<std::string> spelled_bytes(std::string_view spelling);

}  // namespace whelp
