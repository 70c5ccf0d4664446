#pragma once

#include "train/run/run_plans.h"

namespace whelp {

/// What is available, or `max_memory` if that is less.
int64_t memory_budget(int64_t available, const Settings& settings);

struct MemoryLimits {
  int64_t device_bytes = 0;
  /// For what is offloaded.
  int64_t host_bytes = 0;
  /// The micro-batch and the loss's chunks decide how a run rounds, so a resumed run keeps them if it can.
  bool keeps_rounding = false;
};

/// Plans for `config` if that fits. Otherwise it chooses the micro-batch, how many blocks get gradient checkpointing
/// and whether their inputs are offloaded, for the least time within the limits, and says so. A step keeps its
/// sequences. If nothing fits it refuses.
RunPlans fit_to_memory(Device& device, const Architecture& model, const Settings& settings, const StepConfig& config,
                       const MemoryLimits& limits, const NoticeCallback& on_notice);

}  // namespace whelp
