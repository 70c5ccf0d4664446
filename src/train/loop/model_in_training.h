#pragma once

#include <optional>

#include "infer/decoder.h"
#include "infer/evaluator.h"
#include "infer/prompt.h"
#include "train/run/planned_run.h"
#include "whelp/generation.h"

namespace whelp {

/// A run's weights and optimizer on its device, ready for the next step.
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
  /// From the weights as they are now.
  Generation generate(const GenerateOptions& options, const TextCallback& on_text,
                      const NoticeCallback& on_notice = {});

  /// Of the weights that train, as the saved model or adapter has them.
  [[nodiscard]] std::vector<std::string> weight_names() const;
  /// These two are in the layout of a model's files, and refuse any other name. The gradient is the last step's, times
  /// its loss scale.
  [[nodiscard]] HostTensor weight(const std::string& name) const;
  [[nodiscard]] HostTensor gradient(const std::string& name) const;

 private:
  [[nodiscard]] const Parameter& parameter_named(const std::string& name) const;

  const PlannedRun* run_;
  Runtime runtime_;
  TrainingStep step_;
  std::optional<Evaluator> evaluator_;
  std::optional<PromptBuilder> prompts_;
  std::optional<Decoder> decoder_;
};

}  // namespace whelp
