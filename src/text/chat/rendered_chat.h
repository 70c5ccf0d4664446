#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace whelp {

/// From `begin` up to but not including `end`.
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  bool operator==(const ByteRange&) const = default;
};

/// A part of a chat that a rendering lacks.
struct Omission {
  /// None for a variable.
  std::optional<size_t> message;
  /// The message's key that holds the part, or the variable.
  std::string key;
  /// The chat means the same without it, as without the id of a tool call.
  bool is_minor = false;
};

/// Ranges are in order, not empty, and do not overlap.
struct RenderedChat {
  /// It has every special token that the model expects, so a tokenizer must add none.
  std::string text;
  /// What came from the messages and the variables, not from the template. A control token spelled there stays text.
  std::vector<ByteRange> literal;
  /// Each assistant turn that is not masked, from where a prompt for it would end through its end-of-turn token.
  std::vector<ByteRange> answers;
  /// If answers were looked for, a part of one that lies outside them is among these.
  std::vector<Omission> omissions;
};

}  // namespace whelp
