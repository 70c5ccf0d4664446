#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// What a Model is asked to generate, and what it gives.

namespace whelp {

struct Message {
  /// "system", "user", "assistant", or any other that the model's chat template knows.
  std::string role;
  std::string content;
};

struct GenerateOptions {
  // What to go on from: at most one of these three. With none, the model starts a new text.

  /// UTF-8.
  std::string prompt;
  /// Taken as they are, with no token put in front.
  std::vector<int32_t> prompt_ids;
  /// The model's chat template wraps them, and the result is the next answer.
  std::vector<Message> messages;

  int64_t max_tokens = 500;
  /// 0 always takes the likeliest token.
  double temperature = 0.8;
  /// Draws among this many of the likeliest tokens; 0 means all.
  int64_t top_k = 0;
  /// Draws among the fewest tokens whose probabilities add up to this.
  double top_p = 1;
  /// Draws among the tokens that are at least this share as likely as the likeliest.
  double min_p = 0;
  /// Above 1, it makes the tokens of the prompt and of the text so far less likely.
  double repetition_penalty = 1;
  uint64_t seed = 0;
  /// The text ends just before the first of these that it holds.
  std::vector<std::string> stop;
  /// An end token does not end the text.
  bool ignore_end = false;
  /// Text that spells a special token stays text, as it always does in a chat's messages.
  bool split_special_tokens = false;
  /// Past a recurrent model's context, its state starts again from the latest tokens. Other models refuse false.
  bool restart = true;

  /// If set, each token is scored, and so are this many of the likeliest in its place: from 0 to kMostAlternatives.
  std::optional<int> alternatives;
  /// The prompt's tokens are scored too. It needs `alternatives`.
  bool score_prompt = false;

  static constexpr int kMostAlternatives = 20;
};

struct TokenScore {
  int32_t id = 0;
  /// They may be only part of a character.
  std::string bytes;
  /// Natural, and the model's own: before the penalty, the temperature and the filters. NaN for a prompt's first token.
  double log_probability = 0;
};

/// A token of a text.
struct ScoredToken : TokenScore {
  /// The likeliest tokens in its place, the likeliest first.
  std::vector<TokenScore> alternatives;
};

enum class Finish : uint8_t {
  /// It goes on, or the caller ended it.
  none,
  max_tokens,
  end_token,
  stop_string,
};

struct Generation {
  /// The continuation alone, as valid UTF-8.
  std::string text;
  /// Every token that was drawn, an end token and those of a stop string too.
  std::vector<int32_t> ids;
  Finish finish = Finish::none;
  int64_t prompt_tokens = 0;
  /// Of the prompt's tokens, those that the model still held from an earlier call.
  int64_t reused_tokens = 0;
  /// If asked for: one for each of `ids`, and one for each token of the prompt. The prompt's come all at once, first.
  std::vector<ScoredToken> scores;
  std::vector<ScoredToken> prompt_scores;
  /// The time for the prompt is included.
  double tokens_per_s = 0;
};

/// Called with each text that GenerationStream::next gives. Generation ends when it returns false.
using TextCallback = std::function<bool(std::string_view)>;

/// A generation under way, for one thread at a time. Destroying it ends the generation and frees its place in the
/// batch.
class GenerationStream {
 public:
  GenerationStream(GenerationStream&&) noexcept;
  GenerationStream& operator=(GenerationStream&&) noexcept;
  ~GenerationStream();

  /// Waits for one more token, and gives the text that has become certain with it: whole UTF-8 characters, perhaps
  /// none. After a tenth of a second without a token it gives an empty text too, so that the caller can leave. It gives
  /// nothing once the generation has finished, and throws Error if that failed.
  std::optional<std::string> next();

  /// As far as next() has given it.
  [[nodiscard]] const Generation& so_far() const;

 private:
  friend class Model;
  struct State;
  explicit GenerationStream(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace whelp
