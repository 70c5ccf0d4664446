#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "text/bpe/added_tokens.h"
#include "text/bpe/merger.h"
#include "text/bpe/passage.h"
#include "text/tokenizer.h"

namespace whelp::bpe {

/// Hugging Face's stages, on one thread: added tokens, the normalizer, added tokens again, words, merges.
class Pipeline {
 public:
  explicit Pipeline(const Spec& spec);

  struct Request {
    /// Valid UTF-8.
    std::string_view text;
    bool special_tokens = true;
    bool continues = false;
    /// Whether to fill in the offsets, which `literals` need too.
    bool locates = false;
    std::span<const std::pair<size_t, size_t>> literals;
    std::span<const int32_t> ordinary_tokens;
  };
  void encode(const Request& request, Merger::Workspace& workspace, Encoding& encoding) const;

  /// The last safe cut above `floor` and at most at `ceiling`, or else `floor`. The text need not be valid.
  [[nodiscard]] size_t last_cut(std::string_view text, size_t floor, size_t ceiling) const;

  [[nodiscard]] int64_t lost_bytes(std::string_view text) const { return merger_.lost_bytes(text); }

 private:
  class Run;

  [[nodiscard]] bool is_cut(std::string_view text, size_t at) const;
  /// Whether a word ends between two characters, whatever lies around them. `second` is an offset in `pair`.
  [[nodiscard]] bool ends_word(std::string_view pair, size_t second) const;
  [[nodiscard]] size_t word_length(std::string_view text) const;

  NormalizerSpec normalizer_;
  PreTokenizerSpec pre_tokenizer_;
  std::vector<Splitter> splitters_;
  /// As the merger sees one.
  std::string_view space_;
  AddedTokens raw_tokens_;
  AddedTokens normalized_tokens_;
  Merger merger_;
};

}  // namespace whelp::bpe
