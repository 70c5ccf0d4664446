#pragma once

#include <string>
#include <string_view>

namespace whelp {

/// Adds the text as a JSON string. Whether it is UTF-8 is left to the parser, whose caller knows the row.
void append_json_string(std::string& json, std::string_view text);

}  // namespace whelp
