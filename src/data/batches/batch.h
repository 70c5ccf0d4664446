#pragma once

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

  /// Padding throughout: token 0 at positions 0 … length − 1, all masked.
  static Batch blank(int64_t sequences, int64_t length);

  [[nodiscard]] int64_t sequences() const { return std::ssize(tokens) / length; }
  [[nodiscard]] int64_t label_count() const;
  /// `count` sequences from `first` on, blank where there are no more.
  [[nodiscard]] Batch slice(int64_t first, int64_t count) const;
  /// `count` tokens of each sequence, from its token `first` on, at the positions that they had.
  [[nodiscard]] Batch chunk(int64_t first, int64_t count) const;
};

}  // namespace whelp
