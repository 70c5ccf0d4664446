#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace whelp::jinja {

struct Token {
  enum class Kind : uint8_t { data, begin_print, begin_block, end_tag, name, string, number, symbol, end };

  Kind kind;
  /// Of data, after whitespace control; of a string, after its escapes.
  std::string text;
  int line;
};

/// As Jinja does with `trim_blocks` and `lstrip_blocks`. The last token is an end. `line` follows the progress, so that
/// it tells where a refusal arose.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace whelp::jinja
