#pragma once

#include <string>

#include "data/files/input.h"
#include "data/files/notes.h"
#include "text/unicode/decoding.h"

namespace whelp {

/// Where a text has got to, as an editor shows it.
struct TextPosition {
  int64_t line = 1;
  int64_t column = 1;

  void advance(std::string_view text);
};

/// An input's text in blocks of whole characters, as TextDecoder would give all of it.
class TextReader {
 public:
  TextReader(const Input& input, const TextOptions& options, size_t block_bytes);

  /// Replaces `text` with the next block, which may be empty. False at the end.
  bool next(std::string& text);
  /// Tells what was changed so far.
  void report(Notes& notes) const;

 private:
  void read_mark();
  [[nodiscard]] size_t whole_characters() const;
  [[noreturn]] void refuse_block(std::string_view bytes) const;

  const Input& input_;
  TextOptions options_;
  TextDecoder decoder_;
  size_t block_bytes_;
  ByteReader bytes_;
  std::string unread_;
  bool more_ = true;
  /// Goes in front of each block, to be decoded as the file's start was: its mark, and a character that is not one.
  std::string lead_;
  size_t decoded_lead_bytes_ = 0;
  int64_t offset_ = 0;
  TextPosition position_;
  TextChanges changes_;
};

}  // namespace whelp
