#pragma once

#include <filesystem>

#include "models/model_folder.h"
#include "train/run_state.h"

namespace whelp {

/// The model in a run's folder. It knows its own loss, so a run that goes back to a checkpoint, or to its start, never
/// replaces it with a worse one.
class BestModel {
 public:
  explicit BestModel(std::filesystem::path folder);

  /// Saves the runtime's weights if they are better.
  void offer(int64_t step, double loss, const Architecture& model, const Tokenizer& tokenizer, const Runtime& runtime);

  [[nodiscard]] int64_t step() const { return step_; }
  /// NaN while there is no model.
  [[nodiscard]] double loss() const { return loss_; }

 private:
  std::filesystem::path folder_;
  int64_t step_ = 0;
  double loss_ = kNoLoss;
};

/// Whether a loss is finite and below the best so far, which may be kNoLoss.
bool improves(double loss, double best);

}  // namespace whelp
