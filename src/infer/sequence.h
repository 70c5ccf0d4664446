#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <optional>
#include <span>

#include "core/sampling.h"
#include "infer/prompt.h"
#include "infer/stop_filter.h"
#include "models/architecture.h"
#include "text/streams.h"
#include "whelp/phrase.h"

namespace whelp {

/// News of a generation.
struct Progress {
  /// What it has gained. The counts, the rate and the finish replace the earlier ones.
  Generation gain;
  /// If either of these is set, there is no gain.
  Phrase notice;
  std::exception_ptr error;

  /// Gives the new text, or nothing for a notice. Throws the error.
  std::optional<std::string> add_to(Generation& generation, const NoticeCallback& on_notice) &&;
};

/// Refuses options that are out of range, or that the model has no use for.
void check_options(const GenerateOptions& options, const Architecture& model);

/// One generation's text: it turns sampled tokens into progress, and knows when to end.
class Sequence {
 public:
  using Time = std::chrono::steady_clock::time_point;
  using Listener = std::function<void(Progress)>;

  /// The options have been checked, and the tokenizer outlives this. With a `context`, the text ends when it has filled
  /// that, and otherwise its window slides.
  Sequence(GenerateOptions options, Prompt prompt, const Tokenizer& tokenizer, Listener listener,
           std::optional<int64_t> context = {});
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence() = default;

  [[nodiscard]] const GenerateOptions& options() const { return options_; }
  [[nodiscard]] const Sampling& sampling() const { return sampling_; }
  [[nodiscard]] uint64_t seed() const { return seed_; }
  [[nodiscard]] std::span<const int32_t> eos_tokens() const { return prompt_.ends; }
  [[nodiscard]] bool is_eos(int32_t id) const;
  /// The prompt's, and then those that were sampled.
  [[nodiscard]] std::span<const int32_t> tokens() const { return prompt_.tokens; }
  [[nodiscard]] int64_t prompt_tokens() const { return prompt_tokens_; }
  [[nodiscard]] int64_t tokens_left() const { return most_tokens_ - (std::ssize(tokens()) - prompt_tokens_); }
  [[nodiscard]] int64_t unread_tokens() const { return std::ssize(tokens()) - prompt_tokens_ - read_; }
  /// The index of the prompt's next token that wants a score, if any does.
  [[nodiscard]] std::optional<int64_t> unscored() const;

  /// These are for any thread.
  [[nodiscard]] bool is_over() const { return over_; }
  void abandon() { over_ = true; }
  /// How many of the tokens that were sampled its reader has taken.
  void set_read(int64_t tokens) { read_ = tokens; }

  /// It has its place in the batch.
  void begin(int64_t reused_tokens, Time now);
  /// The logits from which unscored() follows.
  void add_prompt_score(std::span<const float> logits);
  /// It needs the logits only if it scores.
  void add_token(int32_t id, std::span<const float> logits, Time now);
  void tell(Phrase notice) { listener_({.notice = std::move(notice)}); }
  void end_with(std::exception_ptr error);

 private:
  void report(Generation gain);
  void report_prompt();

  GenerateOptions options_;
  Prompt prompt_;
  const Tokenizer* tokenizer_;
  Listener listener_;
  uint64_t seed_;
  Sampling sampling_;
  int64_t prompt_tokens_;
  int64_t most_tokens_;
  int64_t reused_tokens_ = 0;
  Time start_;
  std::vector<ScoredToken> prompt_scores_;
  bool scores_prompt_;
  Detokenizer characters_;
  StopFilter filter_;
  std::atomic<bool> over_ = false;
  std::atomic<int64_t> read_ = 0;
};

}  // namespace whelp
