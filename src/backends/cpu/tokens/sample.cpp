#include <bit>
#include <cmath>
#include <functional>
#include <span>

#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/simd/decoding.h"

// One pass finds the largest logit of each block of tokens. Later passes skip the blocks that cannot matter to them.

namespace whelp::cpu {
namespace {

using Op = op::Sample;

/// The least float that is not below it.
float rounded_up(double value) {
  const auto nearest = static_cast<float>(std::max<double>(value, std::numeric_limits<float>::lowest()));
  return nearest < value ? std::nextafter(nearest, HUGE_VALF) : nearest;
}

float just_above(float value) {
  const float next = std::nextafter(value, HUGE_VALF);
  return next > value ? next : std::numeric_limits<float>::min();  // denormals count as 0
}

/// It reorders the values.
float kth_largest(std::span<float> values, int64_t k) {
  std::ranges::nth_element(values, values.begin() + k - 1, std::greater{});
  return values[k - 1];
}

void penalize(std::span<float> logits, const uint32_t* seen, const Sampling& settings) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    for (uint32_t bits = seen[first / 32]; bits != 0; bits &= bits - 1) {
      const size_t token = first + std::countr_zero(bits);
      if (token < logits.size()) logits[token] = settings.penalized(logits[token]);
    }
  }
}

/// Samples one row.
class RowSampler {
 public:
  /// `tops` has room for each block, and `spare` for each token.
  RowSampler(const DecodingRoutines& routines, std::span<const float> logits, float* tops, float* spare)
      : routines_(routines), logits_(logits), tops_(tops, ceil_div(std::ssize(logits), kLogitBlock)), spare_(spare) {}

  int32_t token(const Sampling& settings, int32_t position) {
    if (!routines_.block_tops(logits_.data(), std::ssize(logits_), tops_.data())) return Op::kBroken;
    top_ = std::ranges::max(tops_);
    if (!std::isfinite(top_)) return Op::kBroken;
    const auto block = logits_.subspan((std::ranges::find(tops_, top_) - tops_.begin()) * kLogitBlock);
    greedy_ = static_cast<int32_t>(std::ranges::find(block, top_) - logits_.begin());
    temperature_ = settings.temperature;
    if (temperature_ == 0) return greedy_;
    if (settings.top_p <= 0) return winner(top_, settings.noise(position));

    float least = logit_of(-GumbelNoise::kSpread);
    if (settings.top_k > 0 && settings.top_k < std::ssize(logits_)) least = least_of_top(settings.top_k, least);
    const float least_of_top_k = least;
    if (settings.min_p > 0) least = std::max(least, logit_of(std::log(std::min<double>(settings.min_p, 1))));

    // Where top-p cuts is never worked out. A winner that it keeps is also the winner among those that it keeps, and
    // one that it drops takes all that are no likelier with it. That makes 1 + ln(1 / p) rounds on average.
    while (true) {
      const int32_t token = winner(least, settings.noise(position));
      if (settings.top_p >= 1 || logits_[token] == top_) return token;
      least = just_above(logits_[token]);
      const double needed = weight_from(least) / settings.top_p;
      if (weight_from(least_of_top_k, needed) > needed) return token;
    }
  }

 private:
  [[nodiscard]] float logit_of(double log_weight) const { return rounded_up(top_ + temperature_ * log_weight); }
  [[nodiscard]] Candidates candidates(float least) const { return {logits_.data(), least, top_, 1 / temperature_}; }

  /// Calls visit(tokens) for runs of the blocks that have a logit of `least` or more.
  template <typename Visitor>
  void for_each_run(float least, Visitor visit) const {
    // Short enough for a sum in f32.
    constexpr int64_t kMostBlocks = 32;
    for (int64_t block = 0; block < std::ssize(tops_);) {
      const int64_t first = block++;
      if (tops_[first] < least) continue;
      while (block < std::min<int64_t>(std::ssize(tops_), first + kMostBlocks) && tops_[block] >= least) ++block;
      visit(Range{first * kLogitBlock, std::min<int64_t>(block * kLogitBlock, std::ssize(logits_))});
    }
  }

  /// The k-th largest logit, or `least` if that is more.
  [[nodiscard]] float least_of_top(int64_t k, float least) const {
    if (k <= std::ssize(tops_)) {
      std::ranges::copy(tops_, spare_);
      least = std::max(least, kth_largest({spare_, tops_.size()}, k));
    }
    float* end = spare_;
    for_each_run(least, [&](Range tokens) {
      for (const float logit : logits_.subspan(tokens.begin, tokens.size())) {
        *end = logit;
        end += logit >= least ? 1 : 0;
      }
    });
    return end - spare_ > k ? kth_largest({spare_, end}, k) : least;
  }

  /// It stops adding once it has more than `enough`.
  [[nodiscard]] double weight_from(float least, double enough = HUGE_VAL) const {
    const Candidates kept = candidates(least);
    double total = 0;
    for_each_run(least, [&](Range tokens) {
      if (total <= enough) total += routines_.total_weight(kept, tokens.begin, tokens.end);
    });
    return total;
  }

  /// Only the few tokens that may beat the best so far get their exact noise.
  [[nodiscard]] int32_t winner(float least, GumbelNoise noise) const {
    const Candidates kept = candidates(least);
    int64_t best = greedy_;
    double best_score = noise(greedy_);
    for_each_run(least, [&](Range tokens) {
      for (int64_t token = tokens.begin;; ++token) {
        token = routines_.next_contender(kept, token, tokens.end, noise, static_cast<float>(best_score));
        if (token == tokens.end) return;
        const double score = (double{logits_[token]} - top_) / temperature_ + noise(static_cast<uint32_t>(token));
        if (score > best_score || (score == best_score && token < best)) {
          best = token;
          best_score = score;
        }
      }
    });
    return static_cast<int32_t>(best);
  }

  const DecodingRoutines& routines_;
  std::span<const float> logits_;
  std::span<float> tops_;
  float* spare_;
  float top_ = 0;
  int32_t greedy_ = 0;
  float temperature_ = 0;
};

}  // namespace

Kernel prepare(const op::Sample& sample, const Instruction& plan, Machine machine) {
  const int64_t classes = sample.classes;
  const Split split(machine.threads, plan.inputs[Op::kLogits].rows(), classes);
  Scratch scratch;
  const Scratch::Arrays penalized = scratch.reserve(split.parts(), classes);
  const Scratch::Arrays tops = scratch.reserve(split.parts(), ceil_div(classes, kLogitBlock));
  const Scratch::Arrays spare = scratch.reserve(split.parts(), classes);

  const auto run = [=](const Instruction& call) {
    split.for_each_in_turn([&](int part, int64_t row) {
      const Sampling& settings = data<Sampling>(call.inputs[Op::kSettings])[row];
      int32_t& position = data<int32_t>(call.inputs[Op::kPositions])[row];
      uint32_t* seen = data<uint32_t>(call.inputs[Op::kSeen]) + row * call.inputs[Op::kSeen].columns();
      int32_t& token = data<int32_t>(call.outputs[0])[row];
      token = 0;
      if (position < 0) return;

      std::span logits(data<float>(call.inputs[Op::kLogits]) + row * call.inputs[Op::kLogits].columns(), classes);
      if (settings.repetition_penalty != 1) {
        std::ranges::copy(logits, penalized.of(call, part));
        logits = {penalized.of(call, part), logits.size()};
        penalize(logits, seen, settings);
      }
      token =
          RowSampler(*machine.decoding, logits, tops.of(call, part), spare.of(call, part)).token(settings, position);
      if (token == Op::kBroken) return;
      seen[token / 32] |= 1U << token % 32;
      ++position;
    });
  };
  return {run, scratch.bytes()};
}

}  // namespace whelp::cpu
