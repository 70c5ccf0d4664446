#include "train/loop/training_loop.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "train/config/schedule.h"
#include "train/step/collectives.h"

namespace whelp {
namespace {

constexpr int64_t kMaxSkippedInARow = 20;

/// For Lockstep. A step adds its input's checksum.
enum Call : uint8_t { kQueueStep, kStep, kAwaitStep, kValidate, kEvaluate, kFinish };

/// A loss scale grows until the gradients overflow, so that such a step says nothing about the run's health.
bool is_routine_overflow(const StepFigures& figures) {
  return figures.skipped && figures.loss_scale > 1 && std::isfinite(figures.loss);
}

/// Completes "Start a new run with a lower lr".
Phrase other_remedies(const PlannedRun& run) {
  const Precision precision = run.plans.config().precision();
  if (precision.dtype == DType::f32) return phrase(" or a longer {}", option("warmup"));
  const bool has_bf16 = std::ranges::count(run.device.info().precisions, DType::bf16) > 0;
  const bool bf16_is_safer = precision.fp8 || precision.dtype == DType::f16;
  return phrase(", a longer {}, or {}", option("warmup"),
                option("precision", has_bf16 && bf16_is_safer ? "bf16" : "f32"));
}

std::function<Batch(int64_t)> batch_maker(const PlannedRun& run) {
  return [&run](int64_t step) {
    return run.examples.training->training_batch(run.settings.sequences_per_step(), run.settings.seed, step);
  };
}

/// A long prompt is shown by its end.
std::string shown_part(std::string_view prompt) {
  constexpr size_t kMostBytes = 1000;
  if (prompt.size() <= kMostBytes) return std::string(prompt);
  prompt.remove_prefix(prompt.size() - kMostBytes);
  return fmt::format("...{}", prompt.substr(std::min(prompt.find_first_of(" \n"), prompt.size())));
}

/// Each rank has its part of the loss and of the measures.
void all_reduce(ProcessGroup& group, StepFigures& figures) {
  std::vector<double> sums{figures.loss};
  for (const Measure& measure : figures.measures) sums.push_back(measure.mean);
  group.all_reduce(sums);
  auto sum = sums.begin();
  figures.loss = *sum++;
  for (Measure& measure : figures.measures) measure.mean = *sum++;
}

}  // namespace

TrainingLoop::TrainingLoop(const PlannedRun& run, ModelInTraining& model, const RunFolder& folder,
                           const TrainCallbacks& callbacks)
    : run_(run),
      settings_(run.settings),
      group_(run.rank.group),
      model_(model),
      callbacks_(callbacks),
      state_(run.first_state()),
      lockstep_(group_, callbacks.should_stop),
      batches_(batch_maker(run), state_.step) {
  if (!group_.is_main()) return;
  recorder_.emplace(run, state_, model.runtime(), folder);
  if (run.checkpoint && healthy()) folder.prune_checkpoints(state_.step);
}

void TrainingLoop::start() {
  if (run_.checkpoint && recorder_) tell_of_resuming();
  if (callbacks_.on_start) callbacks_.on_start(run_.summary());
  run_schedule();
}

bool TrainingLoop::step(StepInput input, Wait wait) {
  if (result_ || !goes_on((wait == Wait::yes ? kStep : kQueueStep) + input.checksum())) return false;
  if (!queued_) timed_until_ = Clock::now();
  if (std::optional<QueuedStep> previous = std::exchange(queued_, queue(std::move(input)))) {
    collect(std::move(*previous));
  }
  if (wait == Wait::yes || has_work_after(steps_taken()) || diverged()) complete_step();
  return true;
}

void TrainingLoop::await_step() {
  if (queued_ && goes_on(kAwaitStep)) complete_step();
}

std::optional<Validation> TrainingLoop::evaluate() {
  await_step();
  if (!goes_on(kEvaluate)) return std::nullopt;
  if (const std::optional<double> loss = validation_loss()) {
    return Validation{state_.step, *loss, improves(*loss, state_.best_loss)};
  }
  finish();
  return std::nullopt;
}

void TrainingLoop::save() {
  await_step();
  write_checkpoint();
  if (recorder_) recorder_->flush();
}

TrainResult TrainingLoop::finish() {
  // The others may be about to step or to evaluate, and learn from this vote that they must not.
  const bool was_running = !result_;
  lockstep_.ask_to_stop();
  goes_on(kFinish);
  if (was_running && recorder_) tell_of_unsaved_model();
  return result_.value();
}

bool TrainingLoop::goes_on(uint32_t call) {
  if (lockstep_.proceeds(call)) return true;
  end();
  return false;
}

TrainingLoop::QueuedStep TrainingLoop::queue(StepInput input) {
  const int64_t step = steps_taken();
  const bool is_custom = input.is_custom();
  // A run's place in its data is its step, so its own batch is used up in any case.
  Batch batch = batches_.next();
  if (input.batch) batch = std::move(*input.batch);
  const float lr = input.lr.value_or(static_cast<float>(learning_rate(settings_, step)));
  const Random dropout = Random(settings_.seed).fork("dropout").fork(step);
  return {model_.step().run(batch, lr, dropout), lr, batch.text_tokens(), is_custom};
}

void TrainingLoop::collect(QueuedStep step) {
  StepFigures figures = std::move(step.pending).wait();
  all_reduce(group_, figures);
  if (run_.data.has_rows()) {
    const int64_t padding = settings_.tokens_per_step() - step.tokens;
    figures.measures.push_back(
        {"padding", static_cast<double>(padding) / static_cast<double>(settings_.tokens_per_step())});
  }

  const Clock::time_point now = Clock::now();
  training_time_ += now - std::exchange(timed_until_, now);
  collected_tokens_ += step.tokens;
  // A device that does not run beside the host has done the step after this one too.
  const int64_t ahead = queued_ && !run_.device.info().is_asynchronous ? queued_->tokens : 0;
  tokens_per_s_ = static_cast<double>(collected_tokens_ + ahead) / training_time_.count();
  record(step, figures);
}

void TrainingLoop::record(const QueuedStep& step, const StepFigures& figures) {
  ++state_.step;
  if (step.is_custom) ++state_.custom_steps;
  unsaved_ = true;
  if (recorder_) recorder_->add_step(figures, step.lr, tokens_per_s_);

  if (!figures.skipped) {
    state_.train_loss = figures.loss;
    state_.loss_sum += figures.loss;
    ++state_.loss_count;
    state_.skipped_in_a_row = 0;
  } else if (!is_routine_overflow(figures) && ++state_.skipped_in_a_row == 1) {
    notify(callbacks_.on_notice, "step {} is skipped: its gradient is not finite", state_.step);
  }

  const double seconds_each =
      std::chrono::duration<double>(Clock::now() - start_).count() / static_cast<double>(steps_taken() - first_step_);
  last_step_ = {.step = state_.step,
                .loss = figures.loss,
                .tokens_per_s = tokens_per_s_,
                .seconds_left = seconds_each * static_cast<double>(settings_.steps - state_.step),
                .lr = step.lr,
                .grad_norm = figures.gradient_norm,
                .tokens = step.tokens,
                .skipped = figures.skipped};
  last_loss_scale_ = figures.loss_scale;
  if (callbacks_.on_step) callbacks_.on_step(*last_step_);
}

void TrainingLoop::complete_step() {
  collect(std::exchange(queued_, {}).value());
  run_schedule();
}

void TrainingLoop::run_schedule() {
  if (state_.validated_step < state_.step && (due(settings_.eval_every) || state_.step == settings_.steps)) validate();
  if (unsaved_ && healthy() && settings_.sample_every > 0 && (due(settings_.sample_every) || finished())) sample();
  if (finished() || diverged() || lockstep_.has_stopped()) {
    end();
  } else if (due(settings_.save_every) && healthy()) {
    write_checkpoint();
  }
}

std::optional<double> TrainingLoop::validation_loss() {
  if (!run_.holds_out()) {
    return state_.loss_count > 0 ? state_.loss_sum / static_cast<double>(state_.loss_count) : state_.train_loss;
  }
  return evaluate_across_ranks(group_, model_.evaluator(), *run_.examples.validation, run_.plans.sequences(),
                               [&] { return lockstep_.wants_to_stop(); });
}

void TrainingLoop::validate() {
  if (!lockstep_.proceeds(kValidate)) return;
  const std::optional<double> loss = validation_loss();
  if (!loss) return;

  const Validation validation{state_.step, *loss, improves(*loss, state_.best_loss)};
  state_.validated_step = state_.step;
  state_.loss_sum = 0;
  state_.loss_count = 0;
  state_.validations_since_best = validation.best ? 0 : state_.validations_since_best + 1;
  if (validation.best) state_.best_loss = validation.loss;
  validation_is_finite_ = std::isfinite(validation.loss);
  unsaved_ = true;

  if (!recorder_) return;
  recorder_->add_validation(validation);
  draw_chart();
  if (!run_.holds_out() || !callbacks_.on_validation) return;
  if (callbacks_.validation_awaits_model) recorder_->flush();
  callbacks_.on_validation(validation);
}

void TrainingLoop::sample() {
  if (!callbacks_.on_sample || lockstep_.wants_to_stop()) return;
  const std::vector<Message>& chat = run_.sample.messages;
  std::string text = chat.empty() ? shown_part(run_.sample.prompt) : shown_part(chat.back().content) + '\n';
  try {
    text += model_.generate(run_.sample, [&](std::string_view) { return !lockstep_.wants_to_stop(); }).text;
  } catch (const Error& error) {
    notify(callbacks_.on_notice, "no sample at step {}: {}", state_.step, error);
    return;
  }
  if (!lockstep_.wants_to_stop()) callbacks_.on_sample(state_.step, text);
}

void TrainingLoop::write_checkpoint() {
  if (!std::exchange(unsaved_, false) || !recorder_) return;
  if (state_.validated_step != state_.step) draw_chart();
  recorder_->write_checkpoint();
  if (healthy()) recorder_->prune_checkpoints();
}

void TrainingLoop::draw_chart() const {
  if (recorder_) recorder_->draw_chart(finished() ? state_.step : settings_.steps);
}

void TrainingLoop::end() {
  if (result_) return;
  if (std::optional<QueuedStep> last = std::exchange(queued_, {})) collect(std::move(*last));
  diverged() ? draw_chart() : write_checkpoint();

  // No rank goes on before rank 0 has saved the run and found it sound.
  std::array<double, 2> best{};
  if (recorder_) {
    recorder_->flush();
    tell_of_ending();
    best = {recorder_->best().loss(), static_cast<double>(recorder_->best().step())};
  }
  group_.all_reduce(best);
  result_ = {.steps = state_.step,
             .train_loss = state_.train_loss,
             .best_val_loss = run_.holds_out() ? best[0] : kNoLoss,
             .best_step = static_cast<int64_t>(best[1]),
             .tokens_per_s = tokens_per_s_,
             .interrupted = !finished()};
}

void TrainingLoop::tell_of_resuming() const {
  notify(callbacks_.on_notice, "{} step {}", finished() ? "the run has already ended, at" : "resuming after",
         state_.step);
  if (state_.custom_steps > 0 && !finished()) {
    notify(callbacks_.on_notice,
           "{} so far took the caller's own batch or learning rate, which no checkpoint holds: the caller must go on "
           "giving those of step {} and later",
           counted(state_.custom_steps, "step"), state_.step + 1);
  }
  if (const BestModel& best = recorder_->best(); std::isfinite(state_.best_loss) && std::isnan(best.loss())) {
    notify(callbacks_.on_notice, "{} is missing or damaged: {}", quote_path(best.weights_path()),
           finished() ? phrase("train for more {} to write it again", option("steps"))
                      : "the next validation writes it again");
  }
}

void TrainingLoop::tell_of_unsaved_model() const {
  if (state_.step == first_step_ || state_.step == state_.validated_step) return;
  const int64_t saved = recorder_->best().step();
  notify(callbacks_.on_notice,
         "the run stops after step {}, between validations: {} has its checkpoint, but {}. A trainer's save_model "
         "writes the latest weights",
         state_.step, option("out"), saved > 0 ? fmt::format("the model of step {}", saved) : "no model yet");
}

void TrainingLoop::tell_of_ending() const {
  if (diverged()) {
    const int64_t best_step = recorder_->best().step();
    throw Diverged(phrase(
        "training diverged: at step {}, {}. {}. Start a new run with a lower {} (it was {}){}", state_.step,
        state_.skipped_in_a_row > 0 ? counted(state_.skipped_in_a_row, "step") + " in a row had no finite gradient"
        : run_.holds_out()          ? "the validation loss is not finite"
                                    : "the training loss is not finite",
        best_step > 0 ? fmt::format("The best model, from step {}, is kept", best_step) : "No model was saved",
        option("lr"), settings_.lr, other_remedies(run_)));
  }
  if (const int64_t skipped = recorder_->skipped_steps(); skipped > 0) {
    notify(callbacks_.on_notice, "skipped {} of {}, for a gradient that was not finite", skipped,
           counted(state_.step, "step"));
  }
  if (finished() && state_.step < settings_.steps) {
    notify(callbacks_.on_notice, "stopped early, after {} with no new best ({})",
           counted(state_.validations_since_best, "validation"), option("patience"));
  }
}

bool TrainingLoop::has_work_after(int64_t step) const {
  const std::array intervals{settings_.steps, settings_.eval_every, settings_.save_every, settings_.sample_every};
  return std::ranges::any_of(intervals, [&](int64_t every) { return every > 0 && step % every == 0; });
}

bool TrainingLoop::diverged() const {
  return state_.skipped_in_a_row >= kMaxSkippedInARow || (finished() && !validation_is_finite_);
}

}  // namespace whelp
