#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/random.h"
#include "data/batch.h"
#include "device/runtime.h"
#include "models/passes.h"
#include "whelp/update_rules.h"

namespace whelp {

struct StepConfig {
  PassShape micro_batch;
  int64_t micro_batches = 1;
  bool recompute = false;
  bool fp8 = false;
  /// 0 turns clipping off.
  double max_norm = 1;
  UpdateRule rule;
  float weight_decay = 0.1F;
  /// Biases and the weights of norms decay too.
  bool decay_vectors = false;
  /// For f16 alone.
  LossScaling loss_scaling;

  [[nodiscard]] Precision precision() const { return {micro_batch.precision, fp8}; }
};

/// The plans of a training step. Mostly there is one, from tokens to updated weights. With accumulation there are
/// three: the first micro-batch writes the gradients, the others add to them, and the last plan updates the weights. In
/// fp8 the update is always a plan of its own, so that the scales can be found without it.
std::vector<Plan> plan_step(Device& device, const Architecture& model, const StepConfig& config);

struct StepFigures {
  /// The mean over the step's scored tokens.
  double loss = 0;
  /// Before clipping.
  double gradient_norm = 0;
  /// The gradients were not finite, and nothing was changed.
  bool skipped = false;
  /// The one that the step used; 0 without loss scaling.
  float loss_scale = 0;
};

/// A step that the device may still be working on.
struct PendingStep {
  StepFigures wait() &&;

  int64_t scored_tokens;
  std::optional<PendingTensor> loss_scale;
  std::vector<PendingTensor> losses;
  PendingTensor norm;
};

class TrainingStep {
 public:
  /// `plans` are plan_step's, for the same config. The runtime already holds the weights.
  TrainingStep(Runtime& runtime, std::span<const Plan> plans, const StepConfig& config);

  /// Queues one step. The batch has at most micro_batches · micro_batch.sequences sequences; how it is cut changes
  /// nothing but rounding. `dropout` is a stream of this step's own.
  PendingStep run(const Batch& batch, float rate, Random dropout);

  /// Runs a plan again on its last inputs, and gives the seconds that each of its nodes took.
  std::vector<double> profile(size_t plan_index) { return executables_.at(plan_index).profile(); }

 private:
  std::vector<PendingTensor> run_micro_batches(const Batch& batch, int64_t scored_tokens, uint64_t key);

  Runtime* runtime_;
  StepConfig config_;
  std::vector<Executable> executables_;
  bool lacks_fp8_scales_ = false;
};

}  // namespace whelp
