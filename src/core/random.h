#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace whelp {

/// A counter-based generator (SplitMix64). Streams are derived by name and number and never advanced from step to
/// step, so a run's whole random state is its seed and its step count.
class Random {
 public:
  explicit Random(uint64_t seed);

  /// An independent stream, which does not depend on how much has been drawn from this one.
  [[nodiscard]] Random fork(uint64_t index) const;
  [[nodiscard]] Random fork(std::string_view name) const;

  uint64_t bits();
  /// Uniform in [0, 1).
  double uniform();
  /// Uniform in [0, bound), for a positive bound.
  int64_t below(int64_t bound);

  /// Fills `values` from N(mean, deviation²) on all cores. The result does not depend on their number.
  void fill_normal(std::span<float> values, float mean, float deviation) const;

 private:
  uint64_t key_;
  uint64_t counter_ = 0;
};

}  // namespace whelp
