#pragma once

#include <span>
#include <vector>

#include "train/config/settings.h"
#include "train/step/step.h"
#include "whelp/train.h"

namespace whelp {

/// Every plan of a run, for one way of cutting a step into micro-batches. Validation has the micro-batch's shape.
class RunPlans {
 public:
  /// `config` gives the size of a micro-batch, and the settings how many make a step.
  RunPlans(Device& device, const Architecture& model, const Settings& settings, const StepConfig& config);

  [[nodiscard]] const StepConfig& config() const { return config_; }
  /// In a micro-batch.
  [[nodiscard]] int64_t sequences() const { return config_.micro_batch.sequences; }
  /// The most tokens that the output head takes at once, or 0 if it does not run in chunks.
  [[nodiscard]] int64_t loss_chunk() const;
  /// All that could get gradient checkpointing, and those that do.
  [[nodiscard]] int64_t blocks() const { return plans_.front().blocks; }
  [[nodiscard]] int64_t recomputed_blocks() const { return std::min(config_.checkpointing.blocks, blocks()); }

  [[nodiscard]] std::span<const Plan> all() const { return plans_; }
  [[nodiscard]] std::span<const Plan> step() const { return all().first(step_plans_); }
  [[nodiscard]] const Plan& evaluation() const { return plans_[step_plans_]; }

  /// All but `available`.
  [[nodiscard]] const TrainMemory& memory() const { return memory_; }
  /// An estimate for a micro-batch's blocks, forward and backward.
  [[nodiscard]] double pass_seconds(const NominalRates& rates) const;

 private:
  StepConfig config_;
  std::vector<Plan> plans_;
  size_t step_plans_;
  TrainMemory memory_;
};

}  // namespace whelp
