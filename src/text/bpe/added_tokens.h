#pragma once

#include <bitset>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/spec.h"

namespace whelp::bpe {

/// Finds added tokens in valid UTF-8: the leftmost first, and of those the longest.
class AddedTokens {
 public:
  /// Takes those that are looked for before the normalizer, or those after it.
  AddedTokens(const Spec& spec, bool normalized);

  struct Piece {
    size_t begin;
    size_t end;
    /// Null for the text between tokens, which is never empty.
    const AddedToken* token;
  };
  /// Whether the text from `begin` to `end` may be the special token that it spells.
  using Permit = std::function<bool(int32_t id, size_t begin, size_t end)>;

  void split(std::string_view text, const Permit& permit, const std::function<void(const Piece&)>& on_piece) const;

  /// Whether a cut between these bytes could change what is found, or fall right after it.
  [[nodiscard]] bool touches(char before, char after) const;

 private:
  struct Entry {
    std::string pattern;
    AddedToken token;
  };

  [[nodiscard]] const Entry* longest_at(std::string_view text) const;

  /// Sorted by pattern.
  std::vector<Entry> entries_;
  std::bitset<256> first_bytes_;
  /// By 256 × before + after.
  std::bitset<256 * 256> touched_;
};

}  // namespace whelp::bpe
