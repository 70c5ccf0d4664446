#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "text/unicode/utf8.h"
#include "whelp/options.h"

namespace whelp {

/// What decoding did to a file.
struct TextChanges {
  /// The encoding that it was converted from; empty for UTF-8.
  std::string converted_from;
  bool byte_order_mark = false;
  bool line_ends = false;
};

/// Turns the bytes of one file into UTF-8 with no byte-order mark and with "\n" at the ends of lines.
class TextDecoder {
 public:
  /// Refuses options that make no sense.
  explicit TextDecoder(const TextOptions& options);

  /// Replaces the file's next bytes, which may end anywhere, with whole characters. `source` names the file in a
  /// refusal, and comes quoted.
  void decode(std::string& bytes, std::string_view source, bool is_last = true);
  [[nodiscard]] const TextChanges& changes() const { return changes_; }

  /// Whether a file that starts so is something other than text.
  [[nodiscard]] bool looks_binary(std::string_view start) const;

 private:
  void start(std::string& bytes);
  // These two leave in `bytes` the valid text that they start with, and the rest in `held_`. False if it is no text.
  bool check_utf8(std::string& bytes, bool is_last);
  bool convert(std::string& bytes, bool is_last);
  void unify_line_ends(std::string& text);
  [[noreturn]] void refuse_held(std::string_view source) const;

  /// By its usual name; empty if neither the options nor a mark have named one.
  std::string encoding_;
  bool raw_;
  bool has_started_ = false;
  /// iconv's; null for UTF-8.
  std::unique_ptr<void, int (*)(void*)> converter_{nullptr, nullptr};
  std::string held_;
  /// Where `held_` starts, in the file and in its text.
  int64_t offset_ = 0;
  TextPosition position_;
  bool is_after_carriage_return_ = false;
  TextChanges changes_;
};

}  // namespace whelp
