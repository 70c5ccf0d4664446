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

/// The entries of a JSON object in their order. All its strings are marked with `origin`, if there is one.
Entries parse_entries(std::string_view json, std::optional<size_t> origin);

}  // namespace whelp::jinja
