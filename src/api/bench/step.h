#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "api/timing.h"
#include "train/step/step.h"

namespace whelp {

/// Trains for the sake of the time that it takes, reading each step's figures a step late as a real run does.
class StepTimer {
 public:
  StepTimer(TrainingStep& step, double learning_rate, std::function<Batch()> next_batch);

  void run_first_step() { try_steps(1); }
  double median_seconds(const std::function<bool()>& should_stop);

  /// All that the last step ran, as often as it did. `plans` are the step's.
  std::vector<TimedCall> profile(std::span<const Plan> plans);
  [[nodiscard]] const Batch& last_batch() const { return batches_.back(); }

 private:
  /// Nothing if a step overflowed, as some do while the loss scale settles: such a step does less work.
  std::optional<double> try_steps(int steps);

  TrainingStep& step_;
  float learning_rate_;
  std::function<Batch()> next_batch_;
  std::vector<Batch> batches_;
  Random dropout_{0};
};

}  // namespace whelp
