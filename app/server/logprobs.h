#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "server/json.h"
#include "whelp/generation.h"

// Scored tokens in OpenAI's two formats.

namespace whelp::app {

/// Counts the characters of a text that arrives in pieces. Bytes that form none count as the U+FFFD that replaces them.
class CharacterCounter {
 public:
  explicit CharacterCounter(int64_t start = 0) : count_(start) {}

  /// Returns the index of the character that holds the first byte.
  int64_t add(std::string_view bytes);

  [[nodiscard]] int64_t count() const { return count_; }
  /// Every character so far is whole and valid.
  [[nodiscard]] bool is_valid() const { return !broken_ && missing_ == 0; }

 private:
  [[nodiscard]] bool continues(unsigned char byte) const { return missing_ > 0 && byte >= least_ && byte <= most_; }

  int64_t count_;
  bool broken_ = false;
  /// The bytes that the last character still lacks, and the range of the next.
  int missing_ = 0;
  int least_ = 0;
  int most_ = 0;
};

/// The index in `prompt` of each of its tokens. What the tokenizer put in front takes no room.
std::vector<int64_t> prompt_offsets(std::string_view prompt, std::span<const ScoredToken> tokens);

/// An object of four lists, with no token yet.
Reply completion_logprobs();
void add_completion_logprob(Reply& logprobs, const ScoredToken& token, int64_t offset);

Reply chat_logprobs(std::span<const ScoredToken> tokens);

}  // namespace whelp::app
