#pragma once

#include <memory>
#include <optional>

#include "train/records/checkpoint.h"
#include "train/run/memory_fitting.h"
#include "train/run/run_request.h"
#include "train/run/training_data.h"
#include "train/step/rank_setup.h"
#include "whelp/generation.h"

namespace whelp {

/// A run that has been checked and planned. Making it writes nothing, and allocates nothing on the device.
struct PlannedRun : RunSpec {
  PlannedRun(const RunRequest& request, TrainingData text, Device& target, Precision precision, RankSetup setup,
             std::optional<Checkpoint> start, const NoticeCallback& on_notice);

  [[nodiscard]] TrainPlan summary() const;
  /// The checkpoint's, or a new run's, as it is on this device.
  [[nodiscard]] RunState first_state() const;
  [[nodiscard]] bool holds_out() const { return examples.held_out_tokens > 0; }
  /// Its last step has been validated, or it is out of patience.
  [[nodiscard]] bool is_finished(const RunState& state) const;

  Device& device;
  RankSetup rank;
  /// The request's, which outlives this.
  const BaseModel* base;
  TrainingData data;
  std::optional<Checkpoint> checkpoint;
  std::vector<int32_t> trainable_tokens;
  std::shared_ptr<const Architecture> model;
  /// The model's parameters. Only LoRA freezes any but buffers.
  std::vector<Parameter> trained;
  std::vector<Parameter> frozen;
  /// See is_in_checkpoints.
  std::vector<Parameter> checkpointed;
  GenerateOptions sample;
  int64_t budget;
  RunPlans plans;
};

}  // namespace whelp
