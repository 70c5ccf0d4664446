#pragma once

#include <string>
#include <string_view>

#include "text/tokenizer.h"
#include "text/unicode/utf8.h"

// Text and tokens that arrive in pieces. The tokenizer outlives these.

namespace whelp {

/// Gives the tokens of a whole text, wherever its pieces were cut. It holds only the text since the last safe cut.
class StreamEncoder {
 public:
  explicit StreamEncoder(const Tokenizer& tokenizer, const EncodeOptions& options = {})
      : tokenizer_(&tokenizer), options_(options) {}

  /// The tokens that no later text can change. Pieces of some megabytes keep every core busy. The offset of an
  /// UnknownText counts from encoded_bytes().
  TokenArray push(std::string_view text);
  TokenArray finish() { return take(pending_.size(), true); }

  [[nodiscard]] size_t encoded_bytes() const { return encoded_bytes_; }

 private:
  TokenArray take(size_t bytes, bool last);

  const Tokenizer* tokenizer_;
  EncodeOptions options_;
  std::string pending_;
  size_t encoded_bytes_ = 0;
  /// Text with no cut is searched again only when it has doubled.
  size_t next_search_ = 0;
};

/// Turns tokens into valid UTF-8, a character only when it is whole. Special tokens come out as they are spelled.
class Detokenizer {
 public:
  /// `starts_text` is false for tokens that go on from a prompt, whose first space belongs to the text.
  Detokenizer(const Tokenizer& tokenizer, bool starts_text)
      : tokenizer_(&tokenizer), drops_space_(starts_text && tokenizer.drops_first_space()) {}

  std::string push(int32_t id);
  std::string finish() { return characters_.finish(); }

 private:
  const Tokenizer* tokenizer_;
  bool drops_space_;
  StreamDecoder characters_;
};

}  // namespace whelp
