#include "infer/sequence.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <random>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "core/random.h"
#include "infer/scores.h"
#include "io/messages.h"
#include "models/passes.h"
#include "text/unicode/utf8.h"
#include "weights/generation_config.h"

namespace whelp {
namespace {

/// Below this, only rounding would decide between two tokens.
constexpr double kGreedyTemperature = 1e-6;
/// Above this every token is as likely as any other, and f32 still holds it.
constexpr double kHottest = 1e30;

Sampling sampling_of(const GenerateOptions& options, const SamplingDefaults& own, uint64_t seed) {
  const uint64_t key = Random(seed).fork("sampling").bits();
  const double temperature = options.temperature.value_or(own.temperature.value_or(GenerateOptions::kUsualTemperature));
  const int64_t top_k = options.top_k.value_or(own.top_k.value_or(0));
  return {
      .temperature = temperature < kGreedyTemperature ? 0 : static_cast<float>(std::min(temperature, kHottest)),
      .top_k = static_cast<int32_t>(std::min<int64_t>(top_k, std::numeric_limits<int32_t>::max())),
      .top_p = static_cast<float>(options.top_p.value_or(own.top_p.value_or(1))),
      .min_p = static_cast<float>(options.min_p.value_or(own.min_p.value_or(0))),
      .repetition_penalty = static_cast<float>(options.repetition_penalty.value_or(own.repetition_penalty.value_or(1))),
      .key_low = static_cast<uint32_t>(key),
      .key_high = static_cast<uint32_t>(key >> 32)};
}

template <typename T>
void append(std::vector<T>& all, std::vector<T>& more) {
  std::ranges::move(more, std::back_inserter(all));
}

}  // namespace

uint64_t fresh_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(0, (uint64_t{1} << 53) - 1)(entropy);
}

std::optional<std::string> Progress::add_to(Generation& generation, const NoticeCallback& on_notice) && {
  if (error) std::rethrow_exception(error);
  if (!notice.text().empty()) {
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
  generation.seed = gain.seed;
  return std::move(gain.text);
}

void check_options(const GenerateOptions& options, const Architecture& model) {
  if (options.max_tokens < 0) refuse("{} must be 0 or more, not {}", option("max_tokens"), options.max_tokens);
  if (const double temperature = options.temperature.value_or(0); !(temperature >= 0 && std::isfinite(temperature))) {
    refuse("{} must be 0 or more, not {}", option("temperature"), temperature);
  }
  if (const int64_t top_k = options.top_k.value_or(0); top_k < 0) {
    refuse("{} must be 0 (no limit) or more, not {}", option("top_k"), top_k);
  }
  for (const auto& [name, share] : {std::pair{option("top_p"), options.top_p}, {option("min_p"), options.min_p}}) {
    if (share && !(*share >= 0 && *share <= 1)) refuse("{} must be from 0 to 1, not {}", name, *share);
  }
  if (const double penalty = options.repetition_penalty.value_or(1);
      !(penalty >= 1 / kMostRepetitionPenalty && penalty <= kMostRepetitionPenalty)) {
    refuse("{} must be from {} to {}, not {}; 1 means none", option("repetition_penalty"), 1 / kMostRepetitionPenalty,
           kMostRepetitionPenalty, penalty);
  }
  for (const std::string& stop : options.stop) {
    if (stop.empty()) refuse("a {} string cannot be empty", option("stop"));
    if (find_invalid_utf8(stop)) refuse("the {} string {} is not valid UTF-8", option("stop"), quote(stop));
  }
  if (const int count = options.alternatives.value_or(0); count < 0 || count > GenerateOptions::kMostAlternatives) {
    refuse("alternatives must be from 0 to {}, not {}", GenerateOptions::kMostAlternatives, count);
  }
  if (options.score_prompt && !options.alternatives) refuse("score_prompt needs alternatives, which may be 0");
  if (!options.restart && !memory_of(model).is_all_state()) {
    refuse("{} is for a recurrent model, such as BDH; leave it out", option("restart", false));
  }
}

Sequence::Sequence(GenerateOptions options, Prompt prompt, const Tokenizer& tokenizer, Listener listener,
                   std::optional<int64_t> context)
    : options_(std::move(options)),
      prompt_(std::move(prompt)),
      tokenizer_(&tokenizer),
      listener_(std::move(listener)),
      seed_(options_.seed ? *options_.seed : fresh_seed()),
      sampling_(sampling_of(options_, prompt_.sampling, seed_)),
      prompt_tokens_(std::ssize(prompt_.tokens)),
      // A prompt that fills the context still predicts one token.
      most_tokens_(context ? std::min(options_.max_tokens, std::max<int64_t>(*context - prompt_tokens_, 1))
                           : options_.max_tokens),
      scores_prompt_(options_.score_prompt),
      characters_(tokenizer, options_.prompt.empty() && options_.prompt_ids.empty() && !prompt_.continues_message),
      filter_(prompt_.stops) {}

bool Sequence::is_eos(int32_t id) const { return std::ranges::find(prompt_.ends, id) != prompt_.ends.end(); }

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

  if (!options_.ignore_end && is_eos(id)) {
    gain.finish = Finish::end_token;
  } else {
    gain.text = filter_.push(characters_.push(id));
    if (tokens_left() == 0)
      gain.finish = most_tokens_ < options_.max_tokens ? Finish::context_full : Finish::max_tokens;
  }
  if (gain.finish != Finish::none) {
    gain.text += filter_.push(characters_.finish());
    gain.text += filter_.finish();
  }
  if (filter_.stopped()) gain.finish = Finish::stop_string;
  const std::chrono::duration<double> seconds = now - start_;
  gain.tokens_per_s = static_cast<double>(std::ssize(tokens()) - prompt_tokens_) / seconds.count();
  if (gain.finish == Finish::context_full) {
    tell(fmt::format("the chat has filled the context, so the answer is cut short after {}",
                     counted(most_tokens_, "token")));
  }
  report(std::move(gain));
}

void Sequence::report(Generation gain) {
  if (gain.finish != Finish::none) over_ = true;
  gain.prompt_tokens = prompt_tokens_;
  gain.reused_tokens = reused_tokens_;
  gain.seed = seed_;
  listener_({std::move(gain)});
}

void Sequence::end_with(std::exception_ptr error) {
  if (!over_.exchange(true)) listener_({.error = std::move(error)});
}

}  // namespace whelp
