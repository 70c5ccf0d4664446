#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

// Values to text and back, as Python does it.

namespace whelp::jinja {

/// Appends what `str` gives.
void print(Text& out, const Value& value, Budget& budget);
/// The same as a value; a string stays the one that it is.
Value to_string(const Value& value, Budget& budget);

/// The options of `json.dumps`.
struct JsonStyle {
  bool ascii_only = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string after_item = ", ";
  std::string after_key = ": ";
};
Text to_json(const Value& value, const JsonStyle& style, Budget& budget);

/// Nothing if it is not JSON. Objects keep the order of their keys.
std::optional<Value> parse_json(std::string_view json);
/// Refuses what is not a JSON object.
Entries parse_entries(std::string_view json);

}  // namespace whelp::jinja
