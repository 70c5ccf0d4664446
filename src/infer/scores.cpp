#include "infer/scores.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "core/error.h"

namespace whelp {

ScoredToken score_token(int32_t id, std::span<const float> logits, int alternatives, const Tokenizer& tokenizer) {
  const float top = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - top);
  if (!std::isfinite(total)) fail_on_broken_logits();
  const double log_total = top + std::log(total);
  const auto scored = [&](int32_t token) {
    return TokenScore{token, std::string(tokenizer.bytes(token)), logits[token] - log_total};
  };

  std::vector<int32_t> top_tokens(std::min<int64_t>(alternatives, tokenizer.size()));
  std::ranges::partial_sort_copy(
      std::views::iota(0, static_cast<int32_t>(tokenizer.size())), top_tokens,
      [&](int32_t a, int32_t b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; });
  ScoredToken result{scored(id)};
  for (const int32_t token : top_tokens) result.alternatives.push_back(scored(token));
  return result;
}

void fail_on_broken_logits() {
  fail("the model gave logits that are NaN or infinite: its weights are damaged, or its training diverged");
}

}  // namespace whelp
