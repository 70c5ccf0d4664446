#include <algorithm>
#include <cmath>
#include <functional>

#include "backends/reference/kernels.h"
#include "core/sampling.h"

namespace whelp::reference {
namespace {

/// The least logit that top-k, top-p and min-p all keep.
double least_kept(std::vector<double> logits, const Sampling& settings) {
  std::ranges::sort(logits, std::greater{});
  if (settings.top_k > 0 && settings.top_k < std::ssize(logits)) {
    std::erase_if(logits, [last = logits[settings.top_k - 1]](double logit) { return logit < last; });
  }
  const auto weight = [&](double logit) { return std::exp((logit - logits.front()) / settings.temperature); };
  double total = 0;
  for (const double logit : logits) total += weight(logit);

  size_t kept = 1;
  for (double above = 1; kept < logits.size(); above += weight(logits[kept++])) {
    if ((settings.top_p < 1 && above >= settings.top_p * total) || weight(logits[kept]) < settings.min_p) break;
  }
  return logits[kept - 1];
}

int32_t sample_token(const std::vector<double>& logits, const Sampling& settings, int32_t position) {
  const auto top = std::ranges::max_element(logits);
  if (!std::isfinite(*top) || std::ranges::any_of(logits, [](double logit) { return std::isnan(logit); })) {
    return op::Sample::kBroken;
  }
  if (settings.temperature == 0) return static_cast<int32_t>(top - logits.begin());

  const double least = least_kept(logits, settings);
  const GumbelNoise noise = settings.noise(position);
  std::vector<double> scores(logits.size(), -HUGE_VAL);
  for (uint32_t token = 0; token < logits.size(); ++token) {
    if (logits[token] >= least) scores[token] = (logits[token] - *top) / settings.temperature + noise(token);
  }
  return static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin());
}

}  // namespace

void run(const op::Sample& sample, const Instruction& call) {
  using Op = op::Sample;
  const Array all_logits = load(call.inputs[Op::kLogits]);
  const auto* settings = reinterpret_cast<const Sampling*>(host_pointer(call.inputs[Op::kSettings].address()));
  auto* positions = reinterpret_cast<int32_t*>(host_pointer(call.inputs[Op::kPositions].address()));
  auto* all_seen = reinterpret_cast<uint32_t*>(host_pointer(call.inputs[Op::kSeen].address()));
  Array tokens(call.outputs[0]);
  for (int64_t row = 0; row < all_logits.rows; ++row) {
    if (positions[row] < 0) continue;
    uint32_t* seen = all_seen + row * call.inputs[Op::kSeen].columns();
    std::vector<double> logits(sample.classes);
    for (int64_t t = 0; t < sample.classes; ++t) {
      const auto logit = static_cast<float>(all_logits(row, t));
      logits[t] = (seen[t / 32] >> t % 32 & 1U) != 0 ? settings[row].penalized(logit) : logit;
    }
    const int32_t token = sample_token(logits, settings[row], positions[row]);
    tokens[row] = token;
    if (token == Op::kBroken) continue;
    seen[token / 32] |= 1U << token % 32;
    ++positions[row];
  }
  store(tokens, call.outputs[0]);
}

}  // namespace whelp::reference
