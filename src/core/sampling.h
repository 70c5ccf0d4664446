#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/dropout_mask.h"

// The definition of sampling. Each token's logit gets Gumbel noise, and the largest sum wins. That follows
// the softmax exactly, needs no sorting and no running sum, and lets rounding change a token only at a near tie.

namespace whelp {

/// The noise of one sampled token.
struct GumbelNoise {
  uint32_t offset;
  uint32_t salt;

  /// No noise is this much larger than another.
  static constexpr float kSpread = 26;

  /// In (0, 1), with all of f32's precision near 0, where the large noise comes from.
  [[nodiscard]] constexpr float uniform(uint32_t token) const {
    return std::min((static_cast<float>(scramble(token, offset, salt)) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  }
  [[nodiscard]] float operator()(uint32_t token) const { return -std::log(-std::log1p(-uniform(token))); }
};

/// How one sequence's tokens are sampled, as i32[8].
///
/// After the penalty, a token's weight is exp((logit − the largest logit) / temperature). Top-k keeps the tokens that
/// fewer than k others outrank. Of those, top-p keeps the ones that are outranked by less than p of the weight, and the
/// largest always. Min-p keeps those that weigh min_p or more. So equal logits stay or go together.
struct Sampling {
  /// 0 takes the largest logit, and of equal ones the first.
  float temperature = 1;
  /// 0 keeps all.
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  /// Derived from the seed.
  uint32_t key_low = 0;
  uint32_t key_high = 0;
  /// The tokens of the text that lie before position 0, so that a window that slides meets new noise.
  uint32_t dropped = 0;

  /// For a token that the text already has.
  [[nodiscard]] constexpr float penalized(float logit) const {
    return logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
  }
  /// For the token that follows the one at `position`.
  [[nodiscard]] constexpr GumbelNoise noise(int32_t position) const {
    const uint32_t counter = dropped + static_cast<uint32_t>(position);
    return {scramble(counter, key_low, key_high), scramble(counter, key_high, ~key_low)};
  }
};

constexpr int64_t kSamplingWords = sizeof(Sampling) / sizeof(int32_t);

}  // namespace whelp
