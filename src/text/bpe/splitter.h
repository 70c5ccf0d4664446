#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

namespace whelp::bpe {

/// Hugging Face's Split pre-tokenizer, for any pattern, through PCRE2's JIT. Copies are cheap, and threads may share
/// one.
class Splitter {
 public:
  /// What becomes of a match.
  enum class Behavior : uint8_t { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

  /// With `inverted`, the text between matches counts as the matches. Refuses a pattern that it cannot read; the caller
  /// adds whose it was.
  Splitter(std::string_view regex, Behavior behavior, bool inverted = false);

  /// One thread's memory for matching.
  class Workspace;
  static std::shared_ptr<Workspace> new_workspace();

  /// Gives the pieces of valid UTF-8 in order, none of them empty. Refuses a text on which the pattern backtracks
  /// without end.
  void split(std::string_view text, Workspace& workspace, const std::function<void(std::string_view)>& on_piece) const;

  /// What a cut between two characters does to the pieces of any text.
  enum class Cut : uint8_t {
    kUnsafe,
    /// Every match stays, but the text between two of them may be cut.
    kKeepsMatches,
    /// A piece starts there anyway.
    kKeepsPieces,
  };
  /// `second` is the offset of the second character in `pair`.
  [[nodiscard]] Cut cut_within(std::string_view pair, size_t second) const;

 private:
  struct Codes;

  [[nodiscard]] bool joins(bool is_match, bool follows_match) const;

  std::shared_ptr<const Codes> codes_;
  Behavior behavior_;
  bool inverted_;
};

}  // namespace whelp::bpe
