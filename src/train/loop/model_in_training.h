#pragma once

#include <optional>

#include "infer/decoder.h"
#include "infer/evaluator.h"
#include "train/run/planned_run.h"
#include "whelp/generation.h"

namespace whelp {

/// A job's weights and optimizer on its device, ready for the next step.
class ModelInTraining {
 public:
  /// Allocates for all the plans, but compiles those for validation and samples only when they are first used.
  explicit ModelInTraining(const PlannedRun& run);
  ModelInTraining(const ModelInTraining&) = delete;
  ModelInTraining& operator=(const ModelInTraining&) = delete;
  ~ModelInTraining() = default;

  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  TrainingStep& step() { return step_; }
  Evaluator& evaluator();
  /// The job's sample, from the weights as they are now.
  Generation sample(const TextCallback& on_text);

 private:
  const PlannedRun* run_;
  Runtime runtime_;
  TrainingStep step_;
  std::optional<Evaluator> evaluator_;
  std::optional<Decoder> decoder_;
};

}  // namespace whelp
