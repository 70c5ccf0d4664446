#include "train/loop/run_recorder.h"

#include <algorithm>
#include <cmath>

#include "core/system.h"
#include "train/config/architecture_settings.h"

namespace whelp {
namespace {

/// Of tensors that wait on the host to be written. Any adapter fits, and a model of 0.6B in 16 bits. With more,
/// training waits for the disk until only this much is left.
constexpr int64_t kMostUnwrittenBytes = int64_t{5} << 28;

}  // namespace

RunRecorder::RunRecorder(const PlannedRun& run, const RunState& state, const Runtime& runtime, const RunFolder& folder)
    : run_(run),
      state_(state),
      runtime_(runtime),
      folder_(folder),
      metrics_(folder.metrics_path(), state),
      best_(folder.path(), run),
      writing_(std::min(kMostUnwrittenBytes, available_host_memory() / 4)) {
  // Until a validation has scored the rows as they are read now, the saved model's loss is of others.
  if (!run.former_fingerprint.empty() && std::isnan(state.best_loss)) best_.forget();
}

void RunRecorder::add_step(const StepFigures& figures, float lr, double tokens_per_s) {
  writing_.check();
  metrics_.add_step(state_.step, figures, lr, tokens_per_s);
}

void RunRecorder::add_validation(const Validation& validation) {
  if (run_.holds_out()) metrics_.add_validation(validation);
  best_.offer(validation.step, validation.loss, runtime_, writing_);
}

void RunRecorder::write_checkpoint() {
  metrics_.sync();
  RunState state = state_;
  state.picks = run_.device.tuning().picks;
  whelp::write_checkpoint(folder_.checkpoint_path(state.step), state, runtime_, run_.checkpointed, &writing_);
}

void RunRecorder::prune_checkpoints() {
  writing_.push([&folder = folder_, step = state_.step] { folder.prune_checkpoints(step); });
}

void RunRecorder::draw_chart(int64_t steps) const {
  write_file(folder_.chart_path(), metrics_.chart().svg(describe_architecture(run_.settings), steps));
}

}  // namespace whelp
