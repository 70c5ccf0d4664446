#pragma once

#include <span>
#include <vector>

#include "train/settings.h"

namespace whelp {

/// Every plan of a run, for one way of cutting a step into micro-batches. Validation has the micro-batch's shape.
class RunPlans {
 public:
  /// `config` gives the size of a micro-batch, and the settings how many make a step.
  RunPlans(Device& device, const Architecture& model, const Settings& settings, const StepConfig& config);

  [[nodiscard]] const StepConfig& config() const { return config_; }
  /// In a micro-batch.
  [[nodiscard]] int64_t sequences() const { return config_.micro_batch.sequences; }
  [[nodiscard]] std::span<const Plan> all() const { return plans_; }
  [[nodiscard]] std::span<const Plan> step() const { return all().first(step_plans_); }
  [[nodiscard]] const Plan& evaluation() const { return plans_[step_plans_]; }

  /// All but `available`.
  [[nodiscard]] TrainMemory memory() const;

 private:
  StepConfig config_;
  std::vector<Plan> plans_;
  size_t step_plans_;
};

/// What is available, or `max_memory` if that is less.
int64_t memory_budget(int64_t available, const Settings& settings);

/// Plans for the micro-batch of `config`, or for a smaller one, with a notice, if that needs more than `budget`. A step
/// keeps its number of sequences. If one at a time is too many it recomputes, and if that does not help it refuses.
RunPlans fit_plans(Device& device, const Architecture& model, const Settings& settings, StepConfig config,
                   int64_t budget, const NoticeCallback& on_notice);

}  // namespace whelp
