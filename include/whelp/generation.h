#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "whelp/error.h"
#include "whelp/message.h"

// What a Model is asked to generate, and what it gives.

namespace whelp {

/// A prompt is longer than GenerateOptions::max_prompt_tokens, or a chat than the context.
class __attribute__((visibility("default"))) ContextExceeded : public InputError {
 public:
  using InputError::InputError;
};

/// What a model's generation_config.json sets. The fields mean what those of GenerateOptions do.
struct SamplingDefaults {
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
};

struct GenerateOptions {
  // What to go on from: at most one of these three. With none, the model starts a new text.

  /// UTF-8.
  std::string prompt;
  /// Taken as they are, with no token put in front.
  std::vector<int32_t> prompt_ids;
  /// The model's chat template wraps them, and the result is the next answer, or the rest of the last message if that
  /// is the assistant's. A chat stays within the context: its window never slides.
  std::vector<Message> messages;
  /// Empty, or a JSON object of variables for the chat template, such as "tools" or "enable_thinking".
  std::string template_variables_json;

  int64_t max_tokens = 500;

  // Each of these five that is not set is the model's own (ModelInfo::sampling), or else off.

  /// 0 is greedy. If the model has none either, it is kUsualTemperature.
  std::optional<double> temperature;
  /// Samples among this many of the most probable tokens; 0 means all.
  std::optional<int64_t> top_k;
  /// Samples among the fewest tokens whose probabilities add up to this.
  std::optional<double> top_p;
  /// Samples among the tokens that are at least this share as probable as the top one.
  std::optional<double> min_p;
  /// Above 1, it makes the tokens of the prompt and of the text so far less likely. EOS tokens are exempt.
  std::optional<double> repetition_penalty;

  /// If it is not set, a fresh one is taken, which Generation::seed reports.
  std::optional<uint64_t> seed;
  /// The text ends just before the first of these that it holds.
  std::vector<std::string> stop;
  /// An EOS token does not end the text.
  bool ignore_end = false;
  /// Text that spells a special token stays text, as it always does in a chat's messages.
  bool split_special_tokens = false;
  /// Past a recurrent model's context, its state starts again from the latest tokens. Other models refuse false.
  bool restart = true;

  /// If set, each token is scored, and so are this many top tokens in its place: from 0 to kMostAlternatives.
  std::optional<int> alternatives;
  /// The prompt's tokens are scored too. It needs `alternatives`.
  bool score_prompt = false;

  /// Only generations with the same salt reuse each other's KV cache. Give each user their own, so that neither
  /// Generation::reused_tokens nor the time to the first token tells one what another asked.
  std::string cache_salt;
  /// A longer prompt is refused with ContextExceeded, in memory that follows this number and not the prompt's size.
  std::optional<int64_t> max_prompt_tokens;

  static constexpr int kMostAlternatives = 20;
  static constexpr double kUsualTemperature = 0.8;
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
  /// The top tokens in its place, the most probable first.
  std::vector<TokenScore> alternatives;
};

enum class Finish : uint8_t {
  /// It goes on, or the caller ended it.
  none,
  max_tokens,
  end_token,
  stop_string,
  /// A chat has filled the context.
  context_full,
};

struct Generation {
  /// The continuation alone, as valid UTF-8.
  std::string text;
  /// Every token that was sampled, an EOS token and those of a stop string too.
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
  /// With it, the same options give the same text again.
  uint64_t seed = 0;
};

/// From the system's entropy. It is below 2^53, so that every reader of JSON keeps it exact.
__attribute__((visibility("default"))) uint64_t fresh_seed();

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
