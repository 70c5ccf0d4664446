#pragma once

#include <string>
#include <string_view>

#include "whelp/options.h"

namespace whelp {

/// What decoding did to a file.
struct TextChanges {
  /// The encoding that it was converted from; empty for UTF-8.
  std::string_view converted_from;
  bool byte_order_mark = false;
  bool line_ends = false;
};

/// Of the byte-order mark that a file starts with, in any encoding; 0 if it has none.
size_t mark_length(std::string_view start);

/// Turns the bytes of files into UTF-8 with no byte-order mark and with "\n" at the ends of lines.
class TextDecoder {
 public:
  /// Refuses options that make no sense.
  explicit TextDecoder(const TextOptions& options);

  /// Works in place. `source` names the file in a refusal, and comes quoted.
  TextChanges decode(std::string& bytes, std::string_view source) const;

  /// Whether a file that starts so is something other than text.
  [[nodiscard]] bool looks_binary(std::string_view start) const;

 private:
  /// By its usual name; empty if none was given.
  std::string_view encoding_;
  bool raw_;
};

}  // namespace whelp
