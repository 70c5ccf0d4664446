#pragma once

#include <string>

#include "data/files/input.h"
#include "data/files/notes.h"
#include "text/unicode/decoding.h"

namespace whelp {

/// An input's text in blocks of whole characters.
class TextReader {
 public:
  TextReader(const Input& input, const TextOptions& options, size_t block_bytes)
      : input_(input), decoder_(options), block_bytes_(block_bytes), bytes_(input) {}

  /// Replaces `text` with the next block, which may be empty. False at the end.
  bool next(std::string& text);
  /// Tells what was changed so far.
  void report(Notes& notes) const;

 private:
  const Input& input_;
  TextDecoder decoder_;
  size_t block_bytes_;
  ByteReader bytes_;
  bool more_ = true;
};

}  // namespace whelp
