#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/spec.h"

namespace whelp::bpe {

/// A stretch of text, perhaps rewritten, that knows where its bytes came from.
struct Passage {
  std::string_view text;
  /// Of the first byte, where the text is as it came.
  size_t offset = 0;
  /// Of each byte, where it was rewritten and the caller wants to know.
  const size_t* origins = nullptr;

  [[nodiscard]] size_t origin(size_t at) const { return origins == nullptr ? offset + at : origins[at]; }
  [[nodiscard]] Passage part(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), offset + begin, origins == nullptr ? nullptr : origins + begin};
  }
};

struct Rewrite {
  std::string_view prefix;
  bool nfc = false;
  /// Spaces become "▁".
  bool marks_spaces = false;
};

class Rewriter {
 public:
  /// Unless it `locates`, the origins of its results mean nothing.
  explicit Rewriter(bool locates) : locates_(locates) {}

  /// Of valid UTF-8 that is not empty. The result lasts until the next call.
  Passage apply(const Passage& passage, const Rewrite& rewrite);

 private:
  void put(std::string_view bytes, size_t origin);
  void copy(const Passage& passage, bool marks_spaces);

  bool locates_;
  std::string text_;
  std::vector<size_t> origins_;
};

}  // namespace whelp::bpe
