#pragma once

#include <cstdint>
#include <vector>

#include "data/batches/batch.h"
#include "train/config/settings.h"

namespace whelp {

/// Steps of random rows, packed as train() packs chats. The first 30% of a row is its prompt, and has no labels.
class RandomChats {
 public:
  /// Of a step, without its padding.
  struct Counts {
    double tokens = 0;
    double labels = 0;
    std::vector<double> tokens_by_position;

    /// What all its tokens see in attention.
    [[nodiscard]] double keys(int64_t window) const;
  };

  /// With a `row_length` of 0 the lengths are log-normal, with a mean of 512 tokens if the context cuts none.
  RandomChats(const Settings& settings, int64_t vocabulary, int64_t row_length);

  Batch next_batch();
  /// Over the batches so far.
  [[nodiscard]] Counts mean_counts() const;

 private:
  void count(const Batch& batch);

  int64_t sequences_per_step_;
  Batch epoch_;
  int64_t steps_ = 0;
  Counts sums_;
};

}  // namespace whelp
