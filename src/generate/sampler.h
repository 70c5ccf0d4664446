#pragma once

#include <span>
#include <vector>

#include "core/random.h"

namespace whelp {

/// See GenerateOptions.
struct SamplerOptions {
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  uint64_t seed = 0;
};

/// Draws tokens from logits: temperature first, then top-k, then top-p. Among equal logits the lower id ranks first.
class Sampler {
 public:
  /// Refuses options that are out of range. Only ids below `vocabulary` are drawn.
  Sampler(const SamplerOptions& options, int64_t vocabulary);

  int32_t draw(std::span<const float> logits);

 private:
  struct Candidate {
    int32_t id;
    double weight;
  };

  void keep_top_k();
  void keep_top_p();
  [[nodiscard]] double total_weight() const;

  SamplerOptions options_;
  int64_t vocabulary_;
  Random random_;
  std::vector<Candidate> candidates_;
};

}  // namespace whelp
