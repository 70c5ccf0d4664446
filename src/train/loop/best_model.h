#pragma once

#include <filesystem>

#include "train/run/planned_run.h"
#include "weights/model_saving.h"

namespace whelp {

/// Saves the runtime's weights as the run's model or adapter, in the type that suits its base.
void save_model(const std::filesystem::path& folder, const PlannedRun& run, const Runtime& runtime,
                SaveOptions options = {});

/// The model or the adapter in a run's folder. It knows its own step and loss, so a run that goes back to a checkpoint,
/// or to its start, never replaces it with a worse one.
class BestModel {
 public:
  /// The run outlives this.
  BestModel(std::filesystem::path folder, const PlannedRun& run);

  /// Saves the runtime's weights if they are better or, where the run keeps its last model, later.
  void offer(int64_t step, double loss, const Runtime& runtime, WorkQueue& writing);
  /// The next model that is offered replaces it.
  void forget() {
    step_ = 0;
    loss_ = kNoLoss;
  }

  [[nodiscard]] std::filesystem::path weights_path() const { return folder_ / weights_file_of(*run_->model); }
  [[nodiscard]] int64_t step() const { return step_; }
  /// NaN while there is no model.
  [[nodiscard]] double loss() const { return loss_; }

 private:
  std::filesystem::path folder_;
  const PlannedRun* run_;
  int64_t step_ = 0;
  double loss_ = kNoLoss;
};

/// Whether a loss is finite and below the best so far, which may be kNoLoss.
bool improves(double loss, double best);

}  // namespace whelp
