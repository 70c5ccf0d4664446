#pragma once

#include <chrono>
#include <optional>

#include "data/batches/prefetcher.h"
#include "train/loop/lockstep.h"
#include "train/loop/model_in_training.h"
#include "train/loop/run_recorder.h"
#include "train/loop/step_input.h"

namespace whelp {

/// Resuming would not help such a run.
class Diverged : public Error {
 public:
  using Error::Error;
};

/// Takes a run's steps as its caller asks for them, and does what the schedule has between them. A step's checkpoint
/// follows all else that belongs to that step, so whenever the process dies, what is missing is what a resumed run does
/// again.
///
/// Ranks keep the same state, and so take the same turns. Whichever call finds that the run is over also ends it.
class TrainingLoop {
 public:
  enum class Wait : uint8_t { no, yes };

  /// The folder has begun. All four outlive this.
  TrainingLoop(const PlannedRun& run, ModelInTraining& model, const RunFolder& folder, const TrainCallbacks& callbacks);

  /// Announces the run, and does what was still due after a checkpoint's step.
  void start();
  /// Queues a step, and only then reads the figures of the one before, so that the device always has work. False if the
  /// run has ended, and no step was taken.
  bool step(StepInput input, Wait wait);
  /// Records the step that is queued, if one is.
  void await_step();
  /// The validation loss, which it does not record. Nothing if the run has been stopped.
  std::optional<Validation> evaluate();
  /// Returns once the checkpoint is on the disk.
  void save();
  TrainResult finish();

  [[nodiscard]] int64_t steps_recorded() const { return state_.step; }
  /// With one that is queued.
  [[nodiscard]] int64_t steps_taken() const { return state_.step + (queued_ ? 1 : 0); }
  /// These two are of the last step that this process has recorded.
  [[nodiscard]] const std::optional<TrainProgress>& last_step() const { return last_step_; }
  [[nodiscard]] float last_loss_scale() const { return last_loss_scale_; }

 private:
  using Clock = std::chrono::steady_clock;

  struct QueuedStep {
    PendingStep pending;
    float lr;
    /// Without padding.
    int64_t tokens;
    bool is_custom;
  };

  /// Ends the run unless the ranks go on.
  bool goes_on(uint32_t call);
  QueuedStep queue(StepInput input);
  void collect(QueuedStep step);
  void record(const QueuedStep& step, const StepFigures& figures);
  /// Collects the step that is queued, and does what is due after it.
  void complete_step();
  void run_schedule();
  std::optional<double> validation_loss();
  void validate();
  void sample();
  void write_checkpoint();
  void draw_chart() const;
  void end();
  void tell_of_resuming() const;
  void tell_of_unsaved_model() const;
  void tell_of_ending() const;

  [[nodiscard]] bool due(int64_t every) const { return every > 0 && state_.step % every == 0; }
  [[nodiscard]] bool has_work_after(int64_t step) const;
  [[nodiscard]] bool finished() const { return run_.is_finished(state_); }
  [[nodiscard]] bool healthy() const { return state_.skipped_in_a_row == 0 && validation_is_finite_; }
  [[nodiscard]] bool diverged() const;

  const PlannedRun& run_;
  const Settings& settings_;
  ProcessGroup& group_;
  ModelInTraining& model_;
  const TrainCallbacks& callbacks_;

  RunState state_;
  /// On rank 0.
  std::optional<RunRecorder> recorder_;
  Lockstep lockstep_;
  Prefetcher batches_;
  std::optional<QueuedStep> queued_;
  bool unsaved_ = false;
  bool validation_is_finite_ = true;
  /// Once the run has ended.
  std::optional<TrainResult> result_;

  // Of this process alone.
  std::optional<TrainProgress> last_step_;
  float last_loss_scale_ = 0;
  Clock::time_point start_ = Clock::now();
  int64_t first_step_ = state_.step;
  /// The time during which some step was queued, up to `timed_until_`.
  std::chrono::duration<double> training_time_{0};
  Clock::time_point timed_until_;
  int64_t collected_tokens_ = 0;
  double tokens_per_s_ = 0;
};

}  // namespace whelp
