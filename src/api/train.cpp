#include <atomic>
#include <exception>

#include "api/array.h"
#include "api/run_on_rank.h"
#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "train/loop/training_loop.h"
#include "whelp/train.h"

namespace whelp {
namespace {

/// Holds a trainer for the length of one call.
class ExclusiveUse {
 public:
  explicit ExclusiveUse(std::atomic_flag& in_use) : in_use_(in_use) {
    if (in_use.test_and_set()) refuse("the trainer is busy: it takes one call at a time, and none from its callbacks");
  }
  ExclusiveUse(const ExclusiveUse&) = delete;
  ExclusiveUse& operator=(const ExclusiveUse&) = delete;
  ~ExclusiveUse() { in_use_.clear(); }

 private:
  std::atomic_flag& in_use_;
};

/// The run's own data and schedule would make it another run.
void refuse_custom_steps(const PlannedRun& run) {
  const RunState state = run.first_state();
  if (state.custom_steps == 0 || run.is_finished(state)) return;
  refuse(
      "cannot resume: a program gave {} of this run's {} its own batch or learning rate, which no checkpoint holds. "
      "Resume it with that program's Trainer",
      state.custom_steps, counted(state.step, "step"));
}

}  // namespace

class Trainer::Impl {
 public:
  enum class SteppedBy : uint8_t { caller, train };

  Impl(const TrainOptions& options, const TrainCallbacks& callbacks, SteppedBy stepped_by) : rank(options, callbacks) {
    rank.together([&] {
      rank.claim_folder();
      run = &rank.plan();
      if (stepped_by == SteppedBy::train) refuse_custom_steps(*run);
      if (options.resume && !run->checkpoint) {
        notify(rank.callbacks().on_notice, "there is no checkpoint yet: starting at step 0");
      }
      model = std::make_unique<ModelInTraining>(*run);
      rank.begin_folder();
      loop = std::make_unique<TrainingLoop>(*run, *model, rank.folder(), rank.callbacks());
    });
    advance([&] { loop->start(); });
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    try {
      advance([&] { loop->finish(); });
    } catch (...) {  // NOLINT(bugprone-empty-catch): finish() is there for a caller who wants to know
    }
  }

  /// For work that may leave the run half way through a step, after which it must not be saved.
  template <typename Work>
  std::invoke_result_t<Work> advance(const Work& work) {
    const ExclusiveUse use(in_use);
    if (failure) std::rethrow_exception(failure);
    try {
      return rank.together([&] { return with_remedy(work); });
    } catch (...) {
      failure = std::current_exception();
      throw;
    }
  }

  RunOnRank rank;
  const PlannedRun* run = nullptr;
  std::unique_ptr<ModelInTraining> model;
  std::unique_ptr<TrainingLoop> loop;
  std::atomic_flag in_use;
  std::exception_ptr failure;

 private:
  template <typename Work>
  std::invoke_result_t<Work> with_remedy(const Work& work) const {
    try {
      return work();
    } catch (const Diverged&) {
      throw;
    } catch (const Error& error) {
      fail("{}. The run stopped at step {}; {} continues it from its last checkpoint", error, loop->steps_recorded(),
           option("resume", true));
    }
  }
};

Trainer::Trainer(const TrainOptions& options, const TrainCallbacks& callbacks)
    : Trainer(std::make_unique<Impl>(options, callbacks, Impl::SteppedBy::caller)) {}
Trainer::Trainer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

TrainPlan Trainer::plan() const { return impl_->run->summary(); }
int64_t Trainer::steps_taken() const { return impl_->loop->steps_taken(); }
bool Trainer::has_failed() const { return impl_->failure != nullptr; }

std::optional<TrainProgress> Trainer::step(const StepOptions& options) {
  StepInput input(options, *impl_->run);
  TrainingLoop& loop = *impl_->loop;
  return impl_->advance(
      [&] { return loop.step(std::move(input), TrainingLoop::Wait::yes) ? loop.last_step() : std::nullopt; });
}

bool Trainer::queue_step(const StepOptions& options) {
  StepInput input(options, *impl_->run);
  return impl_->advance([&] { return impl_->loop->step(std::move(input), TrainingLoop::Wait::no); });
}

Validation Trainer::evaluate() {
  if (!impl_->run->holds_out()) refuse("the run holds nothing out to evaluate on: set {}", option("val"));
  const std::optional<Validation> validation = impl_->advance([&] { return impl_->loop->evaluate(); });
  if (!validation) refuse("cannot evaluate: the run was stopped after step {}", steps_taken());
  return *validation;
}

Generation Trainer::generate(const GenerateOptions& options, const TextCallback& on_text) {
  const ExclusiveUse use(impl_->in_use);
  return impl_->model->generate(options, on_text, impl_->rank.callbacks().on_notice);
}

std::vector<int32_t> Trainer::tokenize(std::string_view text) const {
  return impl_->run->data.tokenizer().encode(text, {.special_tokens = true, .framed = true}).span().ids();
}

std::vector<std::string> Trainer::weight_names() const { return impl_->model->weight_names(); }

Array Trainer::weight(const std::string& name) {
  const ExclusiveUse use(impl_->in_use);
  return to_array(impl_->model->weight(name));
}

Array Trainer::gradient(const std::string& name) {
  if (!has_failed()) impl_->advance([&] { impl_->loop->await_step(); });
  const ExclusiveUse use(impl_->in_use);
  if (!impl_->loop->last_step()) refuse("there are no gradients until this trainer has taken a step");
  Array gradient = to_array(impl_->model->gradient(name));
  if (const float scale = impl_->loop->last_loss_scale(); scale > 0) {
    for (float& value : gradient.values) value /= scale;
  }
  return gradient;
}

void Trainer::save() {
  impl_->advance([&] { impl_->loop->save(); });
}

void Trainer::save_model(const std::filesystem::path& folder) {
  const ExclusiveUse use(impl_->in_use);
  if (!impl_->run->rank.group.is_main()) return;
  std::error_code ignored;
  const bool is_free = !std::filesystem::exists(folder, ignored) ||
                       (std::filesystem::is_directory(folder, ignored) && std::filesystem::is_empty(folder, ignored));
  if (folder.empty() || !is_free)
    refuse("cannot save the model to {}: choose a new or empty folder", quote_path(folder));
  whelp::save_model(folder, *impl_->run, impl_->model->runtime());
}

TrainResult Trainer::finish() {
  return impl_->advance([&] { return impl_->loop->finish(); });
}

TrainResult train(const TrainOptions& options, const TrainCallbacks& callbacks) {
  try {
    Trainer trainer(std::make_unique<Trainer::Impl>(options, callbacks, Trainer::Impl::SteppedBy::train));
    while (trainer.queue_step()) {
    }
    return trainer.finish();
  } catch (const Error& error) {
    if (!is_stop(error)) throw;
    return {.train_loss = kNoLoss, .best_val_loss = kNoLoss, .interrupted = true};
  }
}

TrainPlan plan_training(const TrainOptions& options, const TrainCallbacks& callbacks) {
  RunOnRank rank(options, callbacks);
  return rank.together([&] { return rank.plan().summary(); });
}

}  // namespace whelp
