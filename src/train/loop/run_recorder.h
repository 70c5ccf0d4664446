#pragma once

#include "core/work_queue.h"
#include "train/loop/best_model.h"
#include "train/records/metrics.h"
#include "train/records/run_folder.h"

namespace whelp {

/// Writes a run's folder as it trains, which only rank 0 does. Models and checkpoints reach the disk in order while
/// training goes on, and a failure to write them is thrown by a later call.
class RunRecorder {
 public:
  /// The folder has begun. All four outlive this, and the state is that of the run as it goes.
  RunRecorder(const PlannedRun& run, const RunState& state, const Runtime& runtime, const RunFolder& folder);

  void add_step(const StepFigures& figures, float lr, double tokens_per_s);
  /// Saves the model too, if the run keeps this one.
  void add_validation(const Validation& validation);
  void write_checkpoint();
  /// Once all that is queued has been written, keeps only this step's checkpoint and the one before it.
  void prune_checkpoints();
  /// The horizontal axis runs to `steps`.
  void draw_chart(int64_t steps) const;
  /// Waits until all is written.
  void flush() { writing_.finish(); }

  [[nodiscard]] const BestModel& best() const { return best_; }
  [[nodiscard]] int64_t skipped_steps() const { return metrics_.skipped_steps(); }

 private:
  const PlannedRun& run_;
  const RunState& state_;
  const Runtime& runtime_;
  const RunFolder& folder_;
  MetricsLog metrics_;
  BestModel best_;
  WorkQueue writing_;
};

}  // namespace whelp
