#include "io/json_text.h"

#include <fmt/format.h>

#include <algorithm>

namespace whelp {

void append_json_string(std::string& json, std::string_view text) {
  const auto needs_escape = [](unsigned char byte) { return byte < ' ' || byte == '"' || byte == '\\'; };
  json += '"';
  while (true) {
    const size_t plain = std::ranges::find_if(text, needs_escape) - text.begin();
    json += text.substr(0, plain);
    if (plain == text.size()) break;
    if (const char byte = text[plain]; byte >= ' ' || byte == '\n') {
      json += {'\\', byte == '\n' ? 'n' : byte};
    } else {
      json += fmt::format("\\u{:04x}", static_cast<int>(byte));
    }
    text.remove_prefix(plain + 1);
  }
  json += '"';
}

}  // namespace whelp
