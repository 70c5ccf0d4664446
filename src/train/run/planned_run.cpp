#include "train/run/planned_run.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "data/tokens/preview.h"
#include "io/messages.h"
#include "models/loss.h"
#include "train/config/architecture_settings.h"
#include "train/config/lora_settings.h"
#include "train/run/fine_tuning.h"
#include "train/run/samples.h"
#include "train/step/step.h"
#include "weights/weights.h"

namespace whelp {
namespace {

std::vector<Parameter> checkpointed_parameters(const Architecture& model) {
  std::vector<Parameter> parameters = parameters_of(model);
  std::erase_if(parameters, [&](const Parameter& parameter) { return !is_in_checkpoints(parameter, model); });
  return parameters;
}

bool is_gpu(const Device& device) {
  return !device.info().id.starts_with("cpu") && !device.info().id.starts_with("reference");
}

std::string describe_platform(const Device& device, const StepConfig& config, const Settings& settings) {
  std::string text = fmt::format("{}, {}", device.info().name, config.precision());
  for (const std::string& feature : device.info().features) text += ", " + feature;
  if (settings.deterministic && is_gpu(device)) text += ", deterministic";
  if (settings.portable) text += ", portable";
  if (settings.recompute) text += ", recomputing";
  if (config.data_parallel.ranks > 1) text += fmt::format(", {} ranks", config.data_parallel.ranks);
  return text;
}

std::vector<Parameter> parameters_if(const Architecture& model, bool trainable) {
  std::vector<Parameter> parameters = parameters_of(model);
  std::erase_if(parameters, [&](const Parameter& parameter) { return parameter.trainable != trainable; });
  return parameters;
}

std::string describe_blocks(std::span<const Parameter> parameters) {
  double bits = 0;
  double weights = 0;
  for (const Parameter& parameter : parameters) {
    if (!parameter.is_kept_as_blocks()) continue;
    const TensorType blocks{*parameter.kept_as, parameter.shape_of_blocks()};
    bits += 8 * static_cast<double>(blocks.bytes());
    weights += static_cast<double>(blocks.elements());
  }
  return fmt::format("frozen in {:.1f} bits", bits / weights);
}

std::vector<int32_t> tokens_to_train(const PlannedRun& run, const NoticeCallback& on_notice) {
  if (run.checkpoint) return run.checkpoint->state().trainable_tokens;
  if (run.base == nullptr || !run.data.has_rows()) return {};
  return run.base->tokens_to_train(run.settings, *run.examples.training, on_notice);
}

/// A resumed run keeps its kernels, its micro-batch and its loss's chunks, since others round differently.
StepConfig wanted_step(const PlannedRun& run, Precision precision) {
  const DataParallel& data_parallel = run.rank.data_parallel;
  const std::optional<Checkpoint>& checkpoint = run.checkpoint;
  StepConfig config = make_step_config(run.settings, precision);
  config.micro_batch.packed = run.examples.training->packed() || run.examples.validation->packed();
  config.data_parallel = data_parallel;
  config.token_lr_factor = token_lr_factor(run.settings);
  const int64_t share = data_parallel.largest_share(run.settings.sequences_per_step());
  config.micro_batch.sequences = ceil_div(share, ceil_div(share, run.settings.batch_size));
  config.micro_batch.loss_chunk =
      usual_chunk_tokens(config.micro_batch.tokens(), run.model->vocabulary(), precision.dtype, run.data.has_rows());
  if (!checkpoint) return config;
  for (const auto& [problem, kernel] : checkpoint->state().picks) run.device.tuning().picks[problem] = kernel;
  if (checkpoint->state().ranks != data_parallel.ranks) return config;
  config.micro_batch.sequences = std::min(checkpoint->state().micro_batch, run.settings.batch_size);
  config.micro_batch.loss_chunk = checkpoint->state().loss_chunk.value_or(config.micro_batch.loss_chunk);
  return config;
}

/// Whether one sequence at a time does.
FitsMemory fits_memory(const BaseModel* base, Device& device, Precision precision, const RankSetup& rank) {
  return [base, precision, &device, &rank](Settings settings) {
    settings.batch_size = 1;
    const auto model = base->architecture_for(settings, frozen_dtype(base->dtype(), precision, device.info()));
    StepConfig config = make_step_config(settings, precision);
    config.micro_batch.packed = settings.pack;
    config.micro_batch.loss_chunk = usual_chunk_tokens(settings.context, model->vocabulary(), precision.dtype, true);
    // The run itself will sum the gradients of several sequences.
    settings.grad_accum = config.micro_batches = 2;
    try {
      fit_to_memory(device, *model, settings, config, {memory_budget(rank.available_bytes, settings), rank.host_bytes},
                    {});
      return true;
    } catch (const InputError&) {
      return false;
    }
  };
}

void check_checkpoint(const PlannedRun& run, const Checkpoint& checkpoint, const NoticeCallback& on_notice) {
  const RunState& saved = checkpoint.state();
  const RunState now = run.first_state();
  const bool is_former = !run.former_fingerprint.empty() && saved.fingerprint == run.former_fingerprint;
  if ((saved.fingerprint != now.fingerprint && !is_former) || saved.step > run.settings.steps) {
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

std::vector<ExampleLine> first_row(const PlannedRun& run) {
  if (!run.data.has_rows()) return {};
  return abridged(first_examples(run.data.prepared(), run.data.tokenizer(), run.settings.context, 1).front().lines);
}

void tell_of_loss_scale(const PlannedRun& run, const RunRequest& request, const NoticeCallback& on_notice) {
  const Precision precision = run.plans.config().precision();
  if (precision.dtype != DType::f16) {
    const LossScaling usual;
    if (run.settings.loss_scale == usual.initial_scale && run.settings.loss_scale_interval == usual.growth_interval)
      return;
    notify(on_notice, "{} and {} do nothing in {}: only f16 scales its loss", option("loss_scale"),
           option("loss_scale_interval"), precision);
  } else if (run.checkpoint && run.checkpoint->has_loss_scale() && request.changes("loss_scale")) {
    notify(on_notice, "{} is only a run's first scale: this one goes on with that of its checkpoint",
           option("loss_scale"));
  }
}

void check_experts(const PlannedRun& run, const NoticeCallback& on_notice) {
  const auto has_experts = [](const auto& parameters) {
    return std::ranges::any_of(parameters, &Parameter::is_of_experts);
  };
  if (run.settings.router_aux_loss_coef > 0 && !has_experts(run.trained) && !has_experts(run.frozen)) {
    refuse("router_aux_loss_coef is for a mixture of experts, and the model has none: leave it out");
  }
  if (run.model->lora() && has_experts(run.trained) && run.settings.lora_layout.empty()) {
    notify(on_notice, "the experts' adapter is for peft 0.19.1 and later; for an earlier one, use {}",
           option("lora_layout", "peft-0.18"));
  }
}

void tell_of_ranks(const PlannedRun& run, const NoticeCallback& on_notice) {
  const auto& [group, data_parallel, available_bytes, host_bytes, obstacle] = run.rank;
  if (data_parallel.all_reduce == DataParallel::AllReduce::on_device) {
    const std::vector<Node>& nodes = run.plans.step().rbegin()[1].graph.nodes;
    const auto starts_bucket = [](const Node& node) { return node.op.is<op::StartReduction>(); };
    notify(on_notice, "{}: NCCL sums the gradients in {}, while the backward pass runs", counted(group.size(), "rank"),
           counted(std::ranges::count_if(nodes, starts_bucket), "bucket"));
  } else if (data_parallel.all_reduce == DataParallel::AllReduce::on_host) {
    notify(on_notice, "{} ranks: the gradients are summed on the host, through {}{}", group.size(),
           group.transport_name(), obstacle.empty() ? "" : ", since " + obstacle);
  } else if (!obstacle.empty()) {
    notify(on_notice, "{}, which one rank does not need", obstacle);
  }
  if (const int64_t sequences = run.settings.sequences_per_step(); sequences < group.size()) {
    notify(on_notice, "a step has only {}, so some ranks have nothing to do; raise {} or {}",
           counted(sequences, "sequence"), option("batch_size"), option("grad_accum"));
  }
}

}  // namespace

PlannedRun::PlannedRun(const RunRequest& request, TrainingData text, Device& target, Precision precision,
                       RankSetup setup, std::optional<Checkpoint> start, const NoticeCallback& on_notice)
    : RunSpec(request.settle(text, is_gpu(target), fits_memory(request.base(), target, precision, setup), on_notice)),
      device(target),
      rank(std::move(setup)),
      base(request.base()),
      data(std::move(text)),
      checkpoint(std::move(start)),
      trainable_tokens(tokens_to_train(*this, on_notice)),
      model(base != nullptr ? base->architecture_for(settings, frozen_dtype(base->dtype(), precision, device.info()),
                                                     trainable_tokens)
                            : request.architecture_for(settings, data.tokenizer().size())),
      trained(parameters_if(*model, true)),
      frozen(parameters_if(*model, false)),
      checkpointed(checkpointed_parameters(*model)),
      sample(sample_options(settings, data, *examples.validation)),
      budget(memory_budget(rank.available_bytes, settings)),
      plans(fit_to_memory(device, *model, settings, wanted_step(*this, precision),
                          {budget, rank.host_bytes, checkpoint.has_value()}, on_notice)) {
  check_experts(*this, on_notice);
  tell_of_ranks(*this, on_notice);
  if (checkpoint) check_checkpoint(*this, *checkpoint, on_notice);
  tell_of_loss_scale(*this, request, on_notice);
  // A text's first token has no label.
  if (settings.eval_tokens > 0 && settings.eval_tokens + 1 < examples.held_out_tokens &&
      examples.validation->tokens() < examples.held_out_tokens) {
    notify(on_notice, "validation scores the first {} of its {} tokens; {} scores them all", settings.eval_tokens,
           examples.held_out_tokens, option("eval_tokens", 0));
  }
}

TrainPlan PlannedRun::summary() const {
  const StepConfig& config = plans.config();
  TrainMemory memory = plans.memory();
  memory.available = budget;
  return {
      .model = settings.model,
      .device = device.info().id,
      .precision = fmt::to_string(config.precision()),
      .quant = model->blocks().empty() ? describe_low_bits(settings) : describe_blocks(frozen),
      .parameters = count_elements(trained) + count_elements(frozen),
      .trainable_parameters = count_elements(trained),
      .vocabulary = model->vocabulary(),
      .train_tokens = examples.training->tokens(),
      .val_tokens = examples.held_out_tokens,
      .scored_tokens = examples.training->label_count(),
      .padding =
          data.has_rows() ? std::optional(examples.training->padding(settings.sequences_per_step())) : std::nullopt,
      .steps = settings.steps,
      .epochs = static_cast<double>(settings.steps) / examples.training->steps_per_epoch(settings.sequences_per_step()),
      .keeps_last = settings.keep == "last",
      .context = settings.context,
      .chunk = settings.chunk,
      .batch_size = config.micro_batch.sequences,
      .grad_accum = config.micro_batches,
      .ranks = config.data_parallel.ranks,
      .memory = memory,
      .recomputed_blocks = plans.recomputed_blocks(),
      .first_row = first_row(*this)};
}

bool PlannedRun::is_finished(const RunState& state) const {
  const bool out_of_patience = settings.patience > 0 && state.validations_since_best >= settings.patience;
  return state.validated_step == state.step && (state.step == settings.steps || out_of_patience);
}

RunState PlannedRun::first_state() const {
  const PassShape& shape = plans.config().micro_batch;
  RunState state = checkpoint ? checkpoint->state() : RunState{};
  state.micro_batch = shape.sequences;
  state.loss_chunk = plans.loss_chunk();
  state.ranks = rank.data_parallel.ranks;
  if (std::exchange(state.fingerprint, fingerprint) != fingerprint) {
    state.best_loss = kNoLoss;
    state.validations_since_best = 0;
  }
  state.trainable_tokens = trainable_tokens;
  state.platform = describe_platform(device, plans.config(), settings);
  return state;
}

}  // namespace whelp
