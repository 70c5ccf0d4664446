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
  /// It is not UTF-8, and was left as it is.
  bool kept_as_bytes = false;
};

/// Turns the bytes of files into UTF-8 with no byte-order mark and with "\n" at the ends of lines.
class TextDecoder {
 public:
  /// Refuses options that make no sense. With `any_bytes`, a file that is not text passes unchanged.
  TextDecoder(const TextOptions& options, bool any_bytes);

  /// Works in place. `source` names the file in a refusal, and comes quoted.
  TextChanges decode(std::string& bytes, std::string_view source) const;

  /// Whether a file that starts so is something other than text.
  [[nodiscard]] bool looks_binary(std::string_view start) const;

 private:
  /// By its usual name; empty if none was given.
  std::string_view encoding_;
  bool raw_;
  bool any_bytes_;
};

}  // namespace whelp
