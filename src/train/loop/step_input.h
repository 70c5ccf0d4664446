#pragma once

#include <cstdint>
#include <optional>

#include "data/batches/batch.h"
#include "train/run/planned_run.h"
#include "whelp/train.h"

namespace whelp {

/// What a caller puts in place of a step's own batch and learning rate.
struct StepInput {
  /// Refuses a batch that does not suit the run's vocabulary or its plans, and a learning rate that is none.
  StepInput(const StepOptions& options, const PlannedRun& run);

  [[nodiscard]] bool is_custom() const { return batch || lr; }
  [[nodiscard]] uint32_t checksum() const;

  std::optional<Batch> batch;
  std::optional<float> lr;
};

}  // namespace whelp
