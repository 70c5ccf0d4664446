#include "train/job.h"

#include <algorithm>

#include "core/error.h"
#include "formats/messages.h"
#include "generate/generator.h"
#include "models/weights.h"
#include "train/architecture_settings.h"

namespace whelp {
namespace {

bool is_gpu(const Device& device) {
  return !device.info().id.starts_with("cpu") && !device.info().id.starts_with("reference");
}

std::string describe_platform(const Device& device, Precision precision, const Settings& settings) {
  std::string text = fmt::format("{}, {}", device.info().name, precision);
  for (const std::string& feature : device.info().features) text += ", " + feature;
  if (settings.deterministic && is_gpu(device)) text += ", deterministic";
  if (settings.portable) text += ", portable";
  if (settings.recompute) text += ", recomputing";
  return text;
}

/// A resumed run keeps its kernels and its micro-batch, since others round differently.
int64_t adopt_choices(const Checkpoint& checkpoint, Device& device, const Settings& settings) {
  for (const auto& [problem, kernel] : checkpoint.state().picks) device.tuning().picks[problem] = kernel;
  return std::min(checkpoint.state().micro_batch, settings.batch_size);
}

void check_checkpoint(const Checkpoint& checkpoint, const RunState& now, int64_t steps,
                      const NoticeCallback& on_notice) {
  const RunState& saved = checkpoint.state();
  if (saved.fingerprint != now.fingerprint || saved.step > steps) {
    refuse("{} is not from the run that run.toml describes: move it away", quote_path(checkpoint.path()));
  }
  if (saved.platform != now.platform || saved.micro_batch != now.micro_batch) {
    notify(on_notice, "the bits will differ from an unbroken run's: it had batches of {} on {}, and now has {} on {}",
           saved.micro_batch, quote(saved.platform), now.micro_batch, quote(now.platform));
  }
}

}  // namespace

Job::Job(const Request& request, TrainingData text, Device& target, Precision precision,
         std::optional<Checkpoint> start, const NoticeCallback& on_notice)
    : device(target),
      base(request.base()),
      data(std::move(text)),
      settings(request.settle(data, is_gpu(device), on_notice)),
      checkpoint(std::move(start)),
      model(base != nullptr ? base->architecture_for(settings) : make_architecture(settings, data.tokenizer().size())),
      parameters(parameters_of(*model)),
      budget(memory_budget(device, settings)),
      plans(fit_plans(device, *model, settings, precision,
                      checkpoint ? adopt_choices(*checkpoint, device, settings) : settings.batch_size, budget,
                      on_notice)) {
  if (settings.sample_every > 0) {
    try {
      check_generation(sample_options(), data.tokenizer());
    } catch (const InputError& error) {
      refuse("sample_prompt: {}", error.what());
    }
  }
  if (checkpoint) check_checkpoint(*checkpoint, first_state(), settings.steps, on_notice);
  const LossScaling usual;
  if (precision.dtype != DType::f16 &&
      (settings.loss_scale != usual.initial_scale || settings.loss_scale_interval != usual.growth_interval)) {
    notify(on_notice, "--loss-scale and --loss-scale-interval do nothing in {}: only f16 scales its loss", precision);
  }
  if (const int64_t held_out = data.split().validation.size(); validation_tokens().size() < held_out) {
    notify(on_notice, "validation scores the first {} of its {} tokens; --eval-tokens 0 scores them all",
           settings.eval_tokens, held_out);
  }
}

TrainPlan Job::summary() const {
  const StepConfig& config = plans.config();
  TrainMemory memory = plans.memory();
  memory.available = budget;
  return {.model = settings.model,
          .device = device.info().id,
          .precision = fmt::to_string(config.precision()),
          .quant = describe_low_bits(settings),
          .parameters = count_elements(parameters),
          .vocabulary = model->vocabulary(),
          .train_tokens = data.split().training.size(),
          .val_tokens = data.split().validation.size(),
          .steps = settings.steps,
          .context = settings.context,
          .chunk = settings.chunk,
          .batch_size = config.micro_batch.sequences,
          .grad_accum = config.micro_batches,
          .memory = memory};
}

RunState Job::first_state() const {
  const PassShape& shape = plans.config().micro_batch;
  RunState state = checkpoint ? checkpoint->state() : RunState{};
  state.micro_batch = shape.sequences;
  state.fingerprint = data.fingerprint();
  state.platform = describe_platform(device, plans.config().precision(), settings);
  return state;
}

TokenSpan Job::validation_tokens() const {
  const TokenSpan all = data.split().validation;
  return settings.eval_tokens == 0 ? all : all.subspan(0, std::min(all.size(), settings.eval_tokens + 1));
}

GenerateOptions Job::sample_options() const {
  return {.prompt = settings.sample_prompt,
          .max_tokens = settings.sample_tokens,
          .seed = static_cast<uint64_t>(settings.seed)};
}

}  // namespace whelp
