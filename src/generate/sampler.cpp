#include "generate/sampler.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace whelp {
namespace {

/// Below this, only rounding would decide between two tokens.
constexpr double kGreedyTemperature = 1e-6;

constexpr auto kRanksBefore = [](const auto& a, const auto& b) {
  return a.weight != b.weight ? a.weight > b.weight : a.id < b.id;
};

}  // namespace

Sampler::Sampler(const SamplerOptions& options, int64_t vocabulary)
    : options_(options), vocabulary_(vocabulary), random_(Random(options.seed).fork("sampling")) {
  if (!(options.temperature >= 0 && std::isfinite(options.temperature))) {
    refuse("--temperature must be 0 or more, not {}", options.temperature);
  }
  if (options.top_k < 0) refuse("--top-k must be 0 (no limit) or more, not {}", options.top_k);
  if (!(options.top_p >= 0 && options.top_p <= 1)) refuse("--top-p must be from 0 to 1, not {}", options.top_p);
}

int32_t Sampler::draw(std::span<const float> logits) {
  if (std::ssize(logits) < vocabulary_) fail("{} logits are too few for {} tokens", logits.size(), vocabulary_);
  logits = logits.first(vocabulary_);
  const auto best = std::ranges::max_element(logits);
  if (!std::isfinite(*best) || std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); })) {
    fail("the model gave logits that are NaN or infinite: its weights are damaged, or its training diverged");
  }
  if (options_.temperature < kGreedyTemperature) return static_cast<int32_t>(best - logits.begin());

  candidates_.clear();
  for (int32_t id = 0; id < vocabulary_; ++id) {
    const double weight = std::exp((double{logits[id]} - *best) / options_.temperature);
    if (weight > 0) candidates_.push_back({id, weight});
  }
  keep_top_k();
  keep_top_p();

  double remaining = random_.uniform() * total_weight();
  for (const auto& [id, weight] : candidates_) {
    remaining -= weight;
    if (remaining < 0) return id;
  }
  return candidates_.back().id;
}

void Sampler::keep_top_k() {
  if (options_.top_k == 0 || options_.top_k >= std::ssize(candidates_)) return;
  std::ranges::partial_sort(candidates_, candidates_.begin() + options_.top_k, kRanksBefore);
  candidates_.resize(options_.top_k);
}

void Sampler::keep_top_p() {
  if (options_.top_p == 1) return;
  const double total = total_weight();
  // Those below this weigh less than 1 − p even together, so most of a large vocabulary need not be sorted.
  const double least = std::min((1 - options_.top_p) * total / static_cast<double>(candidates_.size()), 1.0);
  std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.weight < least; });
  std::ranges::sort(candidates_, kRanksBefore);

  size_t kept = 1;
  double sum = candidates_.front().weight;
  while (kept < candidates_.size() && sum < options_.top_p * total) sum += candidates_[kept++].weight;
  candidates_.resize(kept);
}

double Sampler::total_weight() const {
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  return total;
}

}  // namespace whelp
