#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/random.h"
#include "data/batches/batch.h"
#include "device/runtime.h"
#include "models/passes.h"
#include "train/config/settings.h"
#include "train/step/data_parallel.h"
#include "whelp/update_rules.h"

namespace whelp {

class ProcessGroup;

struct StepConfig {
  PassShape micro_batch;
  /// On each rank.
  int64_t micro_batches = 1;
  /// A sequence is this many times micro_batch.length. More than one needs micro_batch.state, which is carried from
  /// each chunk to the next; gradients stop at it.
  int64_t chunks = 1;
  GradientCheckpointing checkpointing;
  bool fp8 = false;
  UpdateRule rule;
  /// For all that the other members do not settle.
  Settings settings;
  DataParallel data_parallel;
  /// With it, the rows of trainable tokens leave `rule` for AdamW at this multiple of the learning rate.
  std::optional<float> token_lr_factor;
  /// What the balancing loss of a mixture of experts is multiplied by. With 0 it is only reported.
  double balancing_coefficient = 0;

  [[nodiscard]] Precision precision() const { return {micro_batch.precision, fp8}; }
  [[nodiscard]] int64_t context() const { return chunks * micro_batch.length; }
  /// How often a step runs forward and backward.
  [[nodiscard]] int64_t passes() const { return micro_batches * chunks; }
};

/// As the settings ask, on one rank.
StepConfig make_step_config(const Settings& settings, Precision precision);

/// The plans of a training step. Mostly there is one, from tokens to updated weights. With several passes there are
/// three: the first pass writes the gradients, the others add to them, and the last plan updates the weights. In
/// fp8 the update is always a plan of its own, so that the scales can be found without it.
///
/// So it is among ranks. If their devices all-reduce the gradients, the last pass does that too, and has a plan to
/// itself.
std::vector<Plan> plan_step(Device& device, const Architecture& model, StepConfig config);

/// What a layer measured (see Scope::measure), as a mean over the step's labelled tokens.
struct Measure {
  std::string name;
  double mean = 0;
};

/// Among ranks, the loss and the measures are this rank's part, and add up to the step's.
struct StepFigures {
  /// The mean over the step's labelled tokens.
  double loss = 0;
  /// Before clipping.
  double gradient_norm = 0;
  /// The gradients were not finite, and nothing was changed.
  bool skipped = false;
  /// The one that the step used; 0 without loss scaling.
  float loss_scale = 0;
  std::vector<Measure> measures;
};

/// The figures of one run forward and backward.
struct PendingPass {
  /// They add up to its loss.
  std::vector<PendingTensor> losses;
  /// In the order of PendingStep::measure_names.
  std::vector<PendingTensor> measures;
  /// If there are measures: they count the labelled tokens alone, and so never padding.
  std::vector<int32_t> targets;
  /// Its part of the step's, if the model has experts.
  std::optional<PendingTensor> balancing_loss;
};

/// A step that the device may still be working on.
struct PendingStep {
  StepFigures wait() &&;

  int64_t label_count;
  std::optional<PendingTensor> loss_scale;
  std::vector<std::string> measure_names;
  std::vector<PendingPass> passes;
  PendingTensor norm;
};

class TrainingStep {
 public:
  /// `plans` are plan_step's, for the same config. The runtime already holds the weights. An all-reduce on the host
  /// needs the process group, which outlives this.
  TrainingStep(Runtime& runtime, std::span<const Plan> plans, const StepConfig& config, ProcessGroup* group = nullptr);

  /// Queues one step. The batch is that of all ranks, with at most micro_batches · micro_batch.sequences sequences for
  /// each, of the config's context; how they are shared out changes nothing but rounding, and a balancing loss.
  /// `dropout` is a stream of this step's own.
  PendingStep run(const Batch& batch, float lr, Random dropout);

  /// Runs a plan again on its last inputs, and gives the seconds that each of its nodes took.
  std::vector<double> profile(size_t plan_index) { return executables_.at(plan_index).profile(); }
  /// For each plan, the stages that the last step ran, each as often as it did.
  [[nodiscard]] const std::vector<std::vector<size_t>>& last_stages() const { return last_stages_; }

 private:
  std::vector<PendingPass> run_passes(const Batch& batch, int64_t label_count, uint64_t key);
  [[nodiscard]] size_t plan_for(int64_t pass) const;

  Runtime* runtime_;
  ProcessGroup* group_;
  StepConfig config_;
  std::vector<Executable> executables_;
  std::vector<std::vector<size_t>> last_stages_;
  std::vector<std::string> measure_names_;
  bool has_experts_;
  bool lacks_fp8_scales_ = false;
};

}  // namespace whelp
