#pragma once

#include <optional>

#include "generate/evaluator.h"
#include "generate/generator.h"
#include "train/job.h"

namespace whelp {

/// A job's weights and optimizer on its device, ready for the next step.
class Learner {
 public:
  /// Allocates for all the plans, but compiles those for validation and samples only when they are first used.
  explicit Learner(const Job& job);
  Learner(const Learner&) = delete;
  Learner& operator=(const Learner&) = delete;
  ~Learner() = default;

  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  TrainingStep& step() { return step_; }
  Evaluator& evaluator();
  /// For the weights as they are now.
  Generator& generator();

 private:
  const Job* job_;
  Runtime runtime_;
  TrainingStep step_;
  std::optional<Evaluator> evaluator_;
  std::optional<Generator> generator_;
};

}  // namespace whelp
