#include "train/job.h"

#include <algorithm>

#include "core/error.h"
#include "formats/messages.h"
#include "models/loss.h"
#include "models/weights.h"
#include "train/architecture_settings.h"
#include "train/lora_settings.h"
#include "train/samples.h"

namespace whelp {
namespace {

bool is_gpu(const Device& device) {
  return !device.info().id.starts_with("cpu") && !device.info().id.starts_with("reference");
}

std::string describe_platform(const Device& device, const StepConfig& config, const Settings& settings) {
  std::string text = fmt::format("{}, {}", device.info().name, config.precision());
  for (const std::string& feature : device.info().features) text += ", " + feature;
  if (settings.deterministic && is_gpu(device)) text += ", deterministic";
  if (settings.portable) text += ", portable";
  if (settings.recompute) text += ", recomputing";
  if (config.sharing.ranks > 1) text += fmt::format(", {} ranks", config.sharing.ranks);
  return text;
}

std::vector<Parameter> parameters_if(const Architecture& model, bool trainable) {
  std::vector<Parameter> parameters = parameters_of(model);
  std::erase_if(parameters, [&](const Parameter& parameter) { return parameter.trainable != trainable; });
  return parameters;
}

/// A resumed run keeps its kernels, its micro-batch and its loss's chunks, since others round differently.
StepConfig wanted_step(const Job& job, Precision precision) {
  const Sharing& sharing = job.seat.sharing;
  const std::optional<Checkpoint>& checkpoint = job.checkpoint;
  StepConfig config = make_step_config(job.settings, precision);
  config.micro_batch.packed = job.examples.training->packed() || job.examples.validation->packed();
  config.sharing = sharing;
  const int64_t share = sharing.largest_share(job.settings.sequences_per_step());
  config.micro_batch.sequences = ceil_div(share, ceil_div(share, job.settings.batch_size));
  config.micro_batch.loss_chunk =
      usual_chunk_tokens(config.micro_batch.tokens(), job.model->vocabulary(), precision.dtype, job.data.has_rows());
  if (!checkpoint) return config;
  for (const auto& [problem, kernel] : checkpoint->state().picks) job.device.tuning().picks[problem] = kernel;
  if (checkpoint->state().ranks != sharing.ranks) return config;
  config.micro_batch.sequences = std::min(checkpoint->state().micro_batch, job.settings.batch_size);
  config.micro_batch.loss_chunk = checkpoint->state().loss_chunk.value_or(config.micro_batch.loss_chunk);
  return config;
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
  } else if (saved.loss_chunk.value_or(0) != now.loss_chunk) {
    notify(on_notice, "the bits will differ from an unbroken run's: the output head now takes chunks of {} tokens",
           now.loss_chunk.value_or(0));
  }
}

void tell_of_loss_scale(const Job& job, const Request& request, const NoticeCallback& on_notice) {
  const Precision precision = job.plans.config().precision();
  if (precision.dtype != DType::f16) {
    const LossScaling usual;
    if (job.settings.loss_scale == usual.initial_scale && job.settings.loss_scale_interval == usual.growth_interval)
      return;
    notify(on_notice, "--loss-scale and --loss-scale-interval do nothing in {}: only f16 scales its loss", precision);
  } else if (job.checkpoint && job.checkpoint->has_loss_scale() && request.changes("loss_scale")) {
    notify(on_notice, "--loss-scale is only a run's first scale: this one goes on with that of its checkpoint");
  }
}

/// Validation reads the matrices in the run's precision, so it may see what the saved model has lost.
void tell_of_rounding(const Job& job, const NoticeCallback& on_notice) {
  if (job.base == nullptr || job.settings.lora > 0) return;
  const DType saved = job.base->dtype();
  const DType validated = job.plans.config().precision().dtype;
  if (saved == DType::f32 || validated == saved || validated == DType::bf16) return;
  notify(on_notice,
         "the model is saved in {}, like its base, which rounds away tiny updates that validation in {} still sees; to "
         "keep them, tune an f32 copy from `whelp export --format hf`",
         saved, validated);
}

void tell_of_ranks(const Job& job, const NoticeCallback& on_notice) {
  const auto& [team, sharing, available_bytes, host_bytes, obstacle] = job.seat;
  if (sharing.sums == Sharing::Sums::on_device) {
    const std::vector<Node>& nodes = job.plans.step().rbegin()[1].graph.nodes;
    const auto starts_bucket = [](const Node& node) { return node.op.is<op::StartReduction>(); };
    notify(on_notice, "{}: NCCL sums the gradients in {}, while the backward pass runs", counted(team.size(), "rank"),
           counted(std::ranges::count_if(nodes, starts_bucket), "bucket"));
  } else if (sharing.sums == Sharing::Sums::on_host) {
    notify(on_notice, "{} ranks: the gradients are summed on the host, through {}{}", team.size(), team.medium(),
           obstacle.empty() ? "" : ", since " + obstacle);
  } else if (!obstacle.empty()) {
    notify(on_notice, "{}, which one rank does not need", obstacle);
  }
  if (const int64_t sequences = job.settings.sequences_per_step(); sequences < team.size()) {
    notify(on_notice, "a step has only {}, so some ranks have nothing to do; raise --batch-size or --grad-accum",
           counted(sequences, "sequence"));
  }
}

}  // namespace

Job::Job(const Request& request, TrainingData text, Device& target, Precision precision, Seat place,
         std::optional<Checkpoint> start, const NoticeCallback& on_notice)
    : Course(request.settle(text, is_gpu(target), on_notice)),
      device(target),
      seat(std::move(place)),
      base(request.base()),
      data(std::move(text)),
      checkpoint(std::move(start)),
      model(request.architecture_for(
          settings, data.tokenizer().size(),
          base != nullptr ? frozen_dtype(base->dtype(), precision, device.info()) : std::nullopt)),
      trained(parameters_if(*model, true)),
      frozen(parameters_if(*model, false)),
      sample(sample_options(settings, data, *examples.validation)),
      budget(memory_budget(seat.available_bytes, settings)),
      plans(fit_plans(device, *model, settings, wanted_step(*this, precision),
                      {budget, seat.host_bytes, checkpoint.has_value()}, on_notice)) {
  tell_of_ranks(*this, on_notice);
  if (checkpoint) check_checkpoint(*checkpoint, first_state(), settings.steps, on_notice);
  tell_of_loss_scale(*this, request, on_notice);
  tell_of_rounding(*this, on_notice);
  // A text's first token is not scored.
  if (settings.eval_tokens > 0 && settings.eval_tokens + 1 < examples.held_out_tokens &&
      examples.validation->tokens() < examples.held_out_tokens) {
    notify(on_notice, "validation scores the first {} of its {} tokens; --eval-tokens 0 scores them all",
           settings.eval_tokens, examples.held_out_tokens);
  }
}

TrainPlan Job::summary() const {
  const StepConfig& config = plans.config();
  TrainMemory memory = plans.memory();
  memory.available = budget;
  return {
      .model = settings.model,
      .device = device.info().id,
      .precision = fmt::to_string(config.precision()),
      .quant = describe_low_bits(settings),
      .parameters = count_elements(trained) + count_elements(frozen),
      .trainable_parameters = count_elements(trained),
      .vocabulary = model->vocabulary(),
      .train_tokens = examples.training->tokens(),
      .val_tokens = examples.held_out_tokens,
      .scored_tokens = examples.training->scored_tokens(),
      .padding =
          data.has_rows() ? std::optional(examples.training->padding(settings.sequences_per_step())) : std::nullopt,
      .steps = settings.steps,
      .epochs = static_cast<double>(settings.steps) / examples.training->steps_per_epoch(settings.sequences_per_step()),
      .keeps_last = settings.keep == "last",
      .context = settings.context,
      .chunk = settings.chunk,
      .batch_size = config.micro_batch.sequences,
      .grad_accum = config.micro_batches,
      .ranks = config.sharing.ranks,
      .memory = memory,
      .recomputed_blocks = plans.recomputed_blocks()};
}

RunState Job::first_state() const {
  const PassShape& shape = plans.config().micro_batch;
  RunState state = checkpoint ? checkpoint->state() : RunState{};
  state.micro_batch = shape.sequences;
  state.loss_chunk = plans.loss_chunk();
  state.ranks = seat.sharing.ranks;
  state.fingerprint = fingerprint;
  state.platform = describe_platform(device, plans.config(), settings);
  return state;
}

}  // namespace whelp
