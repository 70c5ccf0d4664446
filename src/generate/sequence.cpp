#include "generate/sequence.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <utility>

#include "core/error.h"
#include "core/random.h"
#include "formats/messages.h"
#include "generate/scores.h"
#include "text/utf8.h"

namespace whelp {
namespace {

/// Below this, only rounding would decide between two tokens.
constexpr double kGreedyTemperature = 1e-6;
/// Above this every token is as likely as any other, and f32 still holds it.
constexpr double kHottest = 1e30;
constexpr double kMostPenalty = 100;

Sampling sampling_of(const GenerateOptions& options) {
  const uint64_t key = Random(options.seed).fork("sampling").bits();
  return {.temperature = options.temperature < kGreedyTemperature
                             ? 0
                             : static_cast<float>(std::min(options.temperature, kHottest)),
          .top_k = static_cast<int32_t>(std::min<int64_t>(options.top_k, std::numeric_limits<int32_t>::max())),
          .top_p = static_cast<float>(options.top_p),
          .min_p = static_cast<float>(options.min_p),
          .repetition_penalty = static_cast<float>(options.repetition_penalty),
          .key_low = static_cast<uint32_t>(key),
          .key_high = static_cast<uint32_t>(key >> 32)};
}

template <typename T>
void append(std::vector<T>& all, std::vector<T>& more) {
  std::ranges::move(more, std::back_inserter(all));
}

}  // namespace

std::optional<std::string> Progress::add_to(Generation& generation, const NoticeCallback& on_notice) && {
  if (error) std::rethrow_exception(error);
  if (!notice.empty()) {
    if (on_notice) on_notice(notice);
    return std::nullopt;
  }
  generation.text += gain.text;
  append(generation.ids, gain.ids);
  append(generation.scores, gain.scores);
  append(generation.prompt_scores, gain.prompt_scores);
  generation.finish = gain.finish;
  generation.prompt_tokens = gain.prompt_tokens;
  generation.reused_tokens = gain.reused_tokens;
  generation.tokens_per_s = gain.tokens_per_s;
  return std::move(gain.text);
}

void check_options(const GenerateOptions& options, const Architecture& model) {
  if (options.max_tokens < 0) refuse("--max-tokens must be 0 or more, not {}", options.max_tokens);
  if (!(options.temperature >= 0 && std::isfinite(options.temperature))) {
    refuse("--temperature must be 0 or more, not {}", options.temperature);
  }
  if (options.top_k < 0) refuse("--top-k must be 0 (no limit) or more, not {}", options.top_k);
  for (const auto& [flag, share] : {std::pair{"--top-p", options.top_p}, {"--min-p", options.min_p}}) {
    if (!(share >= 0 && share <= 1)) refuse("{} must be from 0 to 1, not {}", flag, share);
  }
  if (!(options.repetition_penalty >= 1 / kMostPenalty && options.repetition_penalty <= kMostPenalty)) {
    refuse("--repetition-penalty must be from {} to {}, not {}; 1 means none", 1 / kMostPenalty, kMostPenalty,
           options.repetition_penalty);
  }
  for (const std::string& stop : options.stop) {
    if (stop.empty()) refuse("a --stop string cannot be empty");
    if (find_invalid_utf8(stop)) refuse("the --stop string {} is not valid UTF-8", quote(stop));
  }
  if (const int count = options.alternatives.value_or(0); count < 0 || count > GenerateOptions::kMostAlternatives) {
    refuse("alternatives must be from 0 to {}, not {}", GenerateOptions::kMostAlternatives, count);
  }
  if (options.score_prompt && !options.alternatives) refuse("score_prompt needs alternatives, which may be 0");
  if (!options.restart && !model.is_recurrent()) {
    refuse("--no-restart is for a recurrent model, such as BDH; leave it out");
  }
}

Sequence::Sequence(GenerateOptions options, Prompt prompt, const Tokenizer& tokenizer, Listener listener)
    : options_(std::move(options)),
      prompt_(std::move(prompt)),
      tokenizer_(&tokenizer),
      listener_(std::move(listener)),
      sampling_(sampling_of(options_)),
      prompt_tokens_(std::ssize(prompt_.tokens)),
      scores_prompt_(options_.score_prompt),
      characters_(tokenizer, options_.prompt.empty() && options_.prompt_ids.empty()),
      filter_(prompt_.stops) {}

std::optional<int64_t> Sequence::unscored() const {
  return scores_prompt_ ? std::optional(std::ssize(prompt_scores_)) : std::nullopt;
}

void Sequence::begin(int64_t reused_tokens, Time now) {
  reused_tokens_ = reused_tokens;
  start_ = now;
  if (scores_prompt_) {
    const int32_t first = prompt_.tokens.front();
    prompt_scores_.push_back(
        {{first, std::string(tokenizer_->bytes(first)), std::numeric_limits<double>::quiet_NaN()}});
  }
  if (scores_prompt_ ? prompt_tokens_ == 1 : options_.max_tokens == 0) report_prompt();
}

void Sequence::add_prompt_score(std::span<const float> logits) {
  const int32_t id = prompt_.tokens[prompt_scores_.size()];
  prompt_scores_.push_back(score_token(id, logits, options_.alternatives.value_or(0), *tokenizer_));
  if (std::ssize(prompt_scores_) == prompt_tokens_) report_prompt();
}

void Sequence::report_prompt() {
  scores_prompt_ = false;
  report({.finish = options_.max_tokens == 0 ? Finish::max_tokens : Finish::none,
          .prompt_scores = std::exchange(prompt_scores_, {})});
}

void Sequence::add_token(int32_t id, std::span<const float> logits, Time now) {
  if (id == op::Sample::kBroken) fail_on_broken_logits();
  prompt_.tokens.push_back(id);
  Generation gain{.ids = {id}};
  if (options_.alternatives) gain.scores.push_back(score_token(id, logits, *options_.alternatives, *tokenizer_));

  if (!options_.ignore_end && std::ranges::find(prompt_.ends, id) != prompt_.ends.end()) {
    gain.finish = Finish::end_token;
  } else {
    gain.text = filter_.push(characters_.push(id));
    if (tokens_left() == 0) gain.finish = Finish::max_tokens;
  }
  if (gain.finish != Finish::none) {
    gain.text += filter_.push(characters_.finish());
    gain.text += filter_.finish();
  }
  if (filter_.stopped()) gain.finish = Finish::stop_string;
  const std::chrono::duration<double> seconds = now - start_;
  gain.tokens_per_s = static_cast<double>(std::ssize(tokens()) - prompt_tokens_) / seconds.count();
  report(std::move(gain));
}

void Sequence::report(Generation gain) {
  if (gain.finish != Finish::none) over_ = true;
  gain.prompt_tokens = prompt_tokens_;
  gain.reused_tokens = reused_tokens_;
  listener_({std::move(gain)});
}

void Sequence::end_with(std::exception_ptr error) {
  if (!over_.exchange(true)) listener_({.error = std::move(error)});
}

}  // namespace whelp
