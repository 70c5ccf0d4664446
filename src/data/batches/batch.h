#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace whelp {

/// The target of a token that the loss masks, as PyTorch's ignore_index.
constexpr int32_t kIgnored = -1;

/// Sequences of one length, one after another.
struct Batch {
  int64_t length = 0;
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> targets;
  /// Of each token's document, without padding.
  std::vector<int32_t> lengths;

  static constexpr std::array kFields{&Batch::tokens, &Batch::positions, &Batch::targets, &Batch::lengths};

  /// Padding throughout: token 0 at positions 0 … length − 1, all masked.
  static Batch blank(int64_t sequences, int64_t length);

  /// For a sequence of one document, which padding follows.
  void set_length(int64_t sequence, int64_t document_length);

  [[nodiscard]] int64_t sequences() const { return std::ssize(tokens) / length; }
  [[nodiscard]] int64_t label_count() const;
  /// Of a sequence without its padding, which is all that follows its last label.
  [[nodiscard]] int64_t text_length(int64_t sequence) const;
  /// Likewise of all sequences.
  [[nodiscard]] int64_t text_tokens() const;
  /// `count` sequences from `first` on, blank where there are no more.
  [[nodiscard]] Batch slice(int64_t first, int64_t count) const;
  /// `count` tokens of each sequence, from its token `first` on, at the positions that they had; blank past its end.
  [[nodiscard]] Batch chunk(int64_t first, int64_t count) const;
};

}  // namespace whelp
