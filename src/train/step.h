#pragma once

#include <span>
#include <vector>

#include "core/random.h"
#include "data/batch.h"
#include "device/runtime.h"
#include "models/passes.h"
#include "optim/adamw.h"

namespace whelp {

struct StepConfig {
  PassShape micro_batch;
  int64_t micro_batches = 1;
  bool recompute = false;
  /// 0 turns clipping off.
  float max_norm = 1;
  AdamWOptions optimizer;
};

/// The plans of a training step. Without accumulation there is one, from tokens to updated weights. With it there are
/// three: the first micro-batch writes the gradients, the others add to them, and the last plan updates the weights.
std::vector<Plan> plan_step(Device& device, const Architecture& model, const StepConfig& config);

struct StepFigures {
  /// The mean over the step's scored tokens.
  double loss = 0;
  /// Before clipping.
  double gradient_norm = 0;
  /// The gradients were not finite, and nothing was changed.
  bool skipped = false;
};

/// A step that the device may still be working on.
class PendingStep {
 public:
  PendingStep(std::vector<PendingTensor> losses, PendingTensor verdict, int64_t scored_tokens);

  StepFigures wait() &&;

 private:
  std::vector<PendingTensor> losses_;
  PendingTensor verdict_;
  int64_t scored_tokens_;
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
  StepConfig config_;
  std::vector<Executable> executables_;
};

}  // namespace whelp
