#include "train/loop/training_loop.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "core/system.h"
#include "io/messages.h"
#include "train/config/architecture_settings.h"
#include "train/config/schedule.h"
#include "train/step/collectives.h"

namespace whelp {
namespace {

constexpr int64_t kMaxSkippedInARow = 20;
/// Of tensors that wait on the host to be written. Any adapter fits, and a model of 0.6B in 16 bits. With more,
/// training waits for the disk until only this much is left.
constexpr int64_t kMostUnwrittenBytes = int64_t{5} << 28;

float learning_rate_at(const Settings& settings, int64_t step) {
  return static_cast<float>(learning_rate(settings, step));
}

/// A loss scale grows until the gradients overflow, so that such a step says nothing about the run's health.
bool is_routine_overflow(const StepFigures& figures) {
  return figures.skipped && figures.loss_scale > 1 && std::isfinite(figures.loss);
}

/// Completes "Start a new run with a lower --lr".
std::string other_remedies(const PlannedRun& run) {
  const Precision precision = run.plans.config().precision();
  if (precision.dtype == DType::f32) return " or a longer --warmup";
  const bool has_bf16 = std::ranges::count(run.device.info().precisions, DType::bf16) > 0;
  const bool bf16_is_safer = precision.fp8 || precision.dtype == DType::f16;
  return fmt::format(", a longer --warmup, or --precision {}", has_bf16 && bf16_is_safer ? DType::bf16 : DType::f32);
}

std::function<Batch(int64_t)> batch_maker(const PlannedRun& run) {
  return [&run](int64_t step) {
    return run.examples.training->training_batch(run.settings.sequences_per_step(), run.settings.seed, step);
  };
}

/// The places after each sequence's last target.
int64_t count_padding(const Batch& batch) {
  int64_t padding = 0;
  for (int64_t sequence = 0; sequence < batch.sequences(); ++sequence) {
    const std::span targets = std::span(batch.targets).subspan(sequence * batch.length, batch.length);
    padding +=
        std::find_if(targets.rbegin(), targets.rend(), [](int32_t id) { return id != kIgnored; }) - targets.rbegin();
  }
  return padding;
}

/// A long prompt is shown by its end.
std::string shown_part(std::string_view prompt) {
  constexpr size_t kMostBytes = 1000;
  if (prompt.size() <= kMostBytes) return std::string(prompt);
  prompt.remove_prefix(prompt.size() - kMostBytes);
  return fmt::format("...{}", prompt.substr(std::min(prompt.find_first_of(" \n"), prompt.size())));
}

}  // namespace

TrainingLoop::TrainingLoop(const PlannedRun& run, ModelInTraining& learner, const RunFolder& folder,
                           const TrainCallbacks& callbacks)
    : run_(run),
      settings_(run.settings),
      group_(run.rank.group),
      model_(learner),
      folder_(folder),
      callbacks_(callbacks),
      state_(run.first_state()),
      writing_(std::min(kMostUnwrittenBytes, available_host_memory() / 4)),
      batches_(batch_maker(run), state_.step) {
  if (!group_.is_main()) return;
  metrics_.emplace(folder.metrics_path(), state_);
  best_.emplace(folder.path(), run);
  // Until a validation has scored the rows as they are read now, the saved model's loss is of others.
  if (!run.former_fingerprint.empty() && std::isnan(state_.best_loss)) best_->forget();
}

TrainResult TrainingLoop::run() {
  if (run_.checkpoint && group_.is_main()) {
    if (healthy()) folder_.prune_checkpoints(state_.step);
    tell_of_resuming();
  }
  if (callbacks_.on_start) callbacks_.on_start(run_.summary());
  try {
    loop();
    writing_.finish();
  } catch (const Error& error) {
    fail("{}. The run stopped at step {}; --resume continues it from its last checkpoint", error.what(), state_.step);
  }
  if (group_.is_main()) tell_of_ending();

  // No rank returns before rank 0 has saved the run and found it sound.
  std::array best{best_ ? best_->loss() : 0, best_ ? static_cast<double>(best_->step()) : 0};
  group_.all_reduce(best);
  return {state_.step,   state_.train_loss, holds_out() ? best[0] : kNoLoss, static_cast<int64_t>(best[1]),
          tokens_per_s_, !finished()};
}

void TrainingLoop::tell_of_resuming() const {
  notify(callbacks_.on_notice, "{} step {}", finished() ? "the run has already ended, at" : "resuming after",
         state_.step);
  if (std::isfinite(state_.best_loss) && std::isnan(best_->loss())) {
    notify(callbacks_.on_notice, "{} is missing or damaged: {}", quote_path(best_->weights_path()),
           finished() ? "train for more --steps to write it again" : "the next validation writes it again");
  }
}

void TrainingLoop::tell_of_ending() const {
  if (diverged()) {
    fail("training diverged: at step {}, {}. {}. Start a new run with a lower --lr (it was {}){}", state_.step,
         state_.skipped_in_a_row > 0 ? counted(state_.skipped_in_a_row, "step") + " in a row had no finite gradient"
         : holds_out()               ? "the validation loss is not finite"
                                     : "the training loss is not finite",
         best_->step() > 0 ? fmt::format("The best model, from step {}, is kept", best_->step()) : "No model was saved",
         settings_.lr, other_remedies(run_));
  }
  if (const int64_t skipped = metrics_->skipped_steps(); skipped > 0) {
    notify(callbacks_.on_notice, "skipped {} of {}, for a gradient that was not finite", skipped,
           counted(state_.step, "step"));
  }
  if (finished() && state_.step < settings_.steps) {
    notify(callbacks_.on_notice, "stopped early, after {} with no new best (--patience)",
           counted(state_.validations_since_best, "validation"));
  }
}

void TrainingLoop::loop() {
  while (true) {
    if (state_.validated_step < state_.step && (due(settings_.eval_every) || state_.step == settings_.steps))
      validate();
    if (diverged()) break;
    if (unsaved_ && healthy() && settings_.sample_every > 0 && (due(settings_.sample_every) || finished())) sample();
    const bool ending = finished() || stopping();
    if (unsaved_ && (ending || (due(settings_.save_every) && healthy()))) save();
    if (ending) return;
    train_until(next_pause());
  }
  draw_chart();
}

void TrainingLoop::train_until(int64_t end) {
  const Random dropout = Random(settings_.seed).fork("dropout");
  Clock::time_point last = Clock::now();
  struct Queued {
    PendingStep step;
    int64_t padding, tokens_so_far;
  };
  const auto count_time = [&](const Queued& done) {
    const Clock::time_point now = Clock::now();
    training_time_ += now - std::exchange(last, now);
    // A device that does not run beside the host has done the step after this one too.
    const int64_t tokens = run_.device.info().is_asynchronous ? done.tokens_so_far : queued_tokens_;
    tokens_per_s_ = static_cast<double>(tokens) / training_time_.count();
  };
  const auto collect = [&](Queued& queued) {
    StepFigures figures = std::move(queued.step).wait();
    combine(figures);
    if (run_.data.has_rows()) {
      figures.measures.push_back(
          {"padding", static_cast<double>(queued.padding) / static_cast<double>(settings_.tokens_per_step())});
    }
    count_time(queued);
    record(figures);
  };

  // A step's figures are read only once the next is queued, so the device always has work. Ranks vote on stopping
  // with those figures, for the same reason.
  const auto goes_on = [&] { return !diverged() && !(group_.size() > 1 ? stopping_ : stopping()); };
  std::optional<Queued> previous;
  for (int64_t step = state_.step; step < end && goes_on(); ++step) {
    writing_.check();
    const Batch batch = batches_.next();
    const int64_t padding = count_padding(batch);
    ++queued_steps_;
    queued_tokens_ += settings_.tokens_per_step() - padding;
    Queued queued{model_.step().run(batch, learning_rate_at(settings_, step), dropout.fork(step)), padding,
                  queued_tokens_};
    if (previous) collect(*previous);
    previous = std::move(queued);
  }
  if (previous) collect(*previous);
}

void TrainingLoop::combine(StepFigures& figures) {
  if (group_.size() == 1) return;
  std::vector<double> sums{asked_to_stop() ? 1.0 : 0.0, figures.loss};
  for (const Measure& measure : figures.measures) sums.push_back(measure.mean);
  group_.all_reduce(sums);
  auto sum = sums.begin();
  stopping_ = *sum++ > 0;
  figures.loss = *sum++;
  for (Measure& measure : figures.measures) measure.mean = *sum++;
}

void TrainingLoop::record(const StepFigures& figures) {
  const float lr = learning_rate_at(settings_, state_.step);
  ++state_.step;
  unsaved_ = true;
  if (metrics_) metrics_->add_step(state_.step, figures, lr, tokens_per_s_);

  if (!figures.skipped) {
    state_.train_loss = figures.loss;
    state_.loss_sum += figures.loss;
    ++state_.loss_count;
    state_.skipped_in_a_row = 0;
  } else if (!is_routine_overflow(figures) && ++state_.skipped_in_a_row == 1) {
    notify(callbacks_.on_notice, "step {} is skipped: its gradient is not finite", state_.step);
  }
  if (callbacks_.on_step) {
    const auto seconds_each =
        std::chrono::duration<double>(Clock::now() - start_).count() / static_cast<double>(queued_steps_);
    callbacks_.on_step(
        {state_.step, figures.loss, tokens_per_s_, seconds_each * static_cast<double>(settings_.steps - state_.step)});
  }
}

std::optional<double> TrainingLoop::current_loss() {
  if (!holds_out()) {
    return state_.loss_count > 0 ? state_.loss_sum / static_cast<double>(state_.loss_count) : state_.train_loss;
  }
  return evaluate_across_ranks(group_, model_.evaluator(), *run_.examples.validation, run_.plans.sequences(),
                               [&] { return asked_to_stop(); });
}

void TrainingLoop::validate() {
  if (stopping()) return;
  const std::optional<double> loss = current_loss();
  if (!loss) return;

  const Validation validation{state_.step, *loss, improves(*loss, state_.best_loss)};
  state_.validated_step = state_.step;
  state_.loss_sum = 0;
  state_.loss_count = 0;
  state_.validations_since_best = validation.best ? 0 : state_.validations_since_best + 1;
  if (validation.best) state_.best_loss = validation.loss;
  validation_is_finite_ = std::isfinite(validation.loss);
  unsaved_ = true;

  if (!group_.is_main()) return;
  if (holds_out()) metrics_->add_validation(validation);
  best_->offer(state_.step, validation.loss, model_.runtime(), writing_);
  draw_chart();
  if (!holds_out() || !callbacks_.on_validation) return;
  if (callbacks_.validation_awaits_model) writing_.finish();
  callbacks_.on_validation(validation);
}

void TrainingLoop::sample() {
  if (!callbacks_.on_sample || asked_to_stop()) return;
  const std::vector<Message>& chat = run_.sample.messages;
  std::string text = chat.empty() ? shown_part(run_.sample.prompt) : shown_part(chat.back().content) + '\n';
  try {
    text += model_.sample([&](std::string_view) { return !asked_to_stop(); }).text;
  } catch (const Error& error) {
    notify(callbacks_.on_notice, "no sample at step {}: {}", state_.step, error.what());
    return;
  }
  if (!asked_to_stop()) callbacks_.on_sample(state_.step, text);
}

void TrainingLoop::save() {
  unsaved_ = false;
  if (!group_.is_main()) return;
  metrics_->sync();
  if (state_.validated_step != state_.step) draw_chart();
  state_.picks = run_.device.tuning().picks;
  write_checkpoint(folder_.checkpoint_path(state_.step), state_, model_.runtime(), run_.trained, &writing_);
  if (healthy()) writing_.push([this, step = state_.step] { folder_.prune_checkpoints(step); });
}

void TrainingLoop::draw_chart() const {
  if (!metrics_) return;
  const int64_t steps = finished() ? state_.step : settings_.steps;
  write_file(folder_.chart_path(), metrics_->chart().svg(describe_architecture(settings_), steps));
}

int64_t TrainingLoop::next_pause() const {
  int64_t step = settings_.steps;
  for (const int64_t every : {settings_.eval_every, settings_.save_every, settings_.sample_every}) {
    if (every > 0) step = std::min(step, (state_.step / every + 1) * every);
  }
  return step;
}

bool TrainingLoop::finished() const {
  const bool out_of_patience = settings_.patience > 0 && state_.validations_since_best >= settings_.patience;
  return state_.validated_step == state_.step && (state_.step == settings_.steps || out_of_patience);
}

bool TrainingLoop::diverged() const {
  return state_.skipped_in_a_row >= kMaxSkippedInARow || (finished() && !validation_is_finite_);
}

bool TrainingLoop::asked_to_stop() {
  asked_to_stop_ = asked_to_stop_ || (callbacks_.should_stop && callbacks_.should_stop());
  return asked_to_stop_;
}

bool TrainingLoop::stopping() {
  stopping_ = group_.any(asked_to_stop());
  return stopping_;
}

}  // namespace whelp
