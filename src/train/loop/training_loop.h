#pragma once

#include <chrono>

#include "data/batches/prefetcher.h"
#include "train/loop/best_model.h"
#include "train/loop/model_in_training.h"
#include "train/records/metrics.h"
#include "train/records/run_folder.h"

namespace whelp {

/// The training loop. It writes a step's checkpoint after all else that belongs to that step, so whenever the process
/// dies, what is missing is what a resumed run does again.
///
/// Ranks keep the same state, and so take the same turns. Only rank 0 writes.
class TrainingLoop {
 public:
  /// The folder has begun. All four outlive this.
  TrainingLoop(const PlannedRun& run, ModelInTraining& learner, const RunFolder& folder,
               const TrainCallbacks& callbacks);

  TrainResult run();

 private:
  using Clock = std::chrono::steady_clock;

  void tell_of_resuming() const;
  void tell_of_ending() const;
  void loop();
  void train_until(int64_t end);
  void record(const StepFigures& figures);
  /// On what is held out, or else the mean of the steps since the last time. Nothing if the run is asked to stop.
  std::optional<double> current_loss();
  void validate();
  void sample();
  void save();
  void draw_chart() const;

  [[nodiscard]] bool holds_out() const { return run_.examples.held_out_tokens > 0; }
  [[nodiscard]] bool due(int64_t every) const { return every > 0 && state_.step % every == 0; }
  [[nodiscard]] int64_t next_pause() const;
  [[nodiscard]] bool finished() const;
  [[nodiscard]] bool healthy() const { return state_.skipped_in_a_row == 0 && validation_is_finite_; }
  [[nodiscard]] bool diverged() const;
  /// This rank was, or need not go on.
  bool asked_to_stop();
  /// The ranks' vote on that.
  bool stopping();
  /// Sums the figures over the ranks, which vote on stopping too.
  void combine(StepFigures& figures);

  const PlannedRun& run_;
  const Settings& settings_;
  ProcessGroup& group_;
  ModelInTraining& model_;
  const RunFolder& folder_;
  const TrainCallbacks& callbacks_;

  RunState state_;
  // On rank 0.
  std::optional<MetricsLog> metrics_;
  std::optional<BestModel> best_;
  /// Models and checkpoints reach the disk from here, in order, while training goes on.
  WorkQueue writing_;

  Prefetcher batches_;
  bool unsaved_ = false;
  bool validation_is_finite_ = true;
  bool asked_to_stop_ = false;
  bool stopping_ = false;

  // Of this process alone.
  Clock::time_point start_ = Clock::now();
  std::chrono::duration<double> training_time_{0};
  int64_t queued_steps_ = 0;
  /// Without padding.
  int64_t queued_tokens_ = 0;
  double tokens_per_s_ = 0;
};

}  // namespace whelp
