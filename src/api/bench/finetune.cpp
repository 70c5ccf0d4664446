#include "api/bench/finetune.h"

#include <algorithm>

#include "api/bench/chats.h"
#include "api/bench/random_weights.h"
#include "api/bench/shapes.h"
#include "api/bench/step.h"
#include "api/open_device.h"
#include "core/error.h"
#include "core/mentions.h"
#include "distributed/process_group.h"
#include "io/messages.h"
#include "models/loss.h"
#include "train/config/lora_settings.h"
#include "train/config/settings_table.h"
#include "train/run/fine_tuning.h"
#include "train/run/memory_fitting.h"
#include "train/step/rank_setup.h"
#include "train/step/step.h"
#include "weights/gguf_mix.h"
#include "weights/weights.h"

namespace whelp {
namespace {

constexpr int64_t kUsualTokensPerStep = 16'384;

Settings finetune_settings(const BenchOptions& options, const nn::Sizes& shape) {
  if (!options.quant.empty() && find_mix(options.quant) == nullptr) {
    refuse("for the workload finetune, {} takes {}, not {}; for 8-bit floats, use {}", option("quant"), mix_names(),
           quote(options.quant), option("precision", "fp8"));
  }
  const int64_t usual_context = std::min(std::max(kLongestTuningContext, options.row_length), shape.context);
  const int64_t context = options.context != 0 ? options.context : usual_context;
  SettingValues given{{"model", std::string("random weights")},
                      {"width", shape.width},
                      {"context", context},
                      {"lora", options.lora},
                      {"max_memory", options.max_memory},
                      {"recompute", options.recompute}};
  given["batch_size"] =
      options.batch_size != 0 ? options.batch_size : std::max<int64_t>(kUsualTokensPerStep / context, 1);
  if (!options.lora_modules.empty()) given["lora_modules"] = options.lora_modules;
  if (!options.quant.empty()) given["quant"] = options.quant;
  if (!options.optimizer.empty()) given["optimizer"] = options.optimizer;
  Settings settings = tuning_settings(check_settings(given));
  if (context > shape.context) refuse("context is {}, but the model has positions for only {}", context, shape.context);
  if (options.row_length < 0 || options.row_length > context) {
    refuse("{} must be from 0 (uneven rows) to the context of {}, not {}", option("row_length"), context,
           options.row_length);
  }
  return settings;
}

RunPlans plan_run(Device& device, Precision precision, const Architecture& model, const Settings& settings,
                  const NoticeCallback& on_notice) {
  StepConfig config = make_step_config(settings, precision);
  config.micro_batch.packed = true;
  config.micro_batch.loss_chunk =
      usual_chunk_tokens(config.micro_batch.tokens(), model.vocabulary(), precision.dtype, true);
  ProcessGroup alone;
  const RankSetup rank = set_up_rank(alone, device);
  return fit_to_memory(device, model, settings, config,
                       {memory_budget(rank.available_bytes, settings), rank.host_bytes}, on_notice);
}

/// A weight costs two operations for a token forward, two for its input's gradient and, if it trains, two for its own.
/// Only tokens with a label reach the output head, and only its own tokens an expert. Attention has two matmuls forward
/// and twice as many backward. So has the delta rule, whose three with the state count as in its recurrent form.
double model_flops(const Architecture& model, const RandomChats::Counts& step) {
  const Graph graph = evaluation_graph(model, {});
  double flops = 0;
  for (const Parameter& parameter : graph.parameters) {
    const bool is_adapter = model.lora() && parameter.trainable;
    const bool is_in_a_block = is_adapter || parameter.is_router || parameter.hidden != HiddenLayout::none;
    double uses = parameter.is_head ? step.labels : is_in_a_block ? step.tokens : 0;
    if (parameter.is_of_experts()) {
      uses *= static_cast<double>(parameter.experts.chosen) / static_cast<double>(parameter.experts.count);
    }
    flops += uses * (parameter.trainable ? 6 : 4) * static_cast<double>(count_elements({&parameter, 1}));
  }
  for (const Node& node : graph.nodes) {
    if (const auto* attention = node.op.as<op::Attention>()) {
      flops += step.keys(attention->window) * 12 * static_cast<double>(graph.values[node.outputs[0]].type.columns());
    } else if (const auto* rule = node.op.as<op::DeltaRule>()) {
      flops += step.tokens * 18 * static_cast<double>(rule->state_width());
    }
  }
  return flops;
}

}  // namespace

BenchResult bench_finetune(const BenchOptions& options, const NoticeCallback& on_notice) {
  const Stopwatch since_start;
  Architecture model = architecture_of_shape(options.model.empty() ? "qwen3-0.6b" : options.model);
  const Settings settings = finetune_settings(options, model.sizes());
  const auto [device, precision, cache] = open_device(options.device, on_notice);

  std::vector<Parameter> base = parameters_of(model);
  std::vector<Parameter> adapter;
  if (const Mix* mix = find_mix(settings.quant)) model = model.with_blocks(block_types(model, *mix));
  if (settings.lora > 0) {
    const LoraConfig lora = lora_config(settings, model, frozen_dtype(kRandomWeightsType, precision, device->info()));
    model = model.with_lora(lora);
    base.clear();
    for (const Parameter& parameter : parameters_of(model)) (parameter.trainable ? adapter : base).push_back(parameter);
  }
  const RunPlans plans = plan_run(*device, precision, model, settings, on_notice);

  BenchResult result{device->info().id, device->info().name, std::string(format_as(precision)), plans.sequences()};
  std::vector<TimedCall> calls;
  std::vector<int32_t> positions;
  {
    Runtime runtime(*device);
    runtime.reserve(plans.all());
    load_random_weights(runtime, base, settings.seed);
    initialize_weights(runtime, adapter, settings.seed);
    TrainingStep step(runtime, plans.step(), plans.config());
    RandomChats chats(settings, model.vocabulary(), options.row_length);
    StepTimer timer(step, settings.lr, [&] { return chats.next_batch(); });
    timer.run_first_step();
    result.first_step_s = since_start.seconds();

    const double seconds = timer.median_seconds(options.should_stop);
    const RandomChats::Counts counts = chats.mean_counts();
    result.step_ms = 1e3 * seconds;
    result.tokens_per_s = counts.tokens / seconds;
    result.peak_gib = static_cast<double>(plans.memory().total) / kGibibyte;
    result.finetune = FinetuneFigures{.model_tflops_per_s = 1e-12 * model_flops(model, counts) / seconds,
                                      .padding = 1 - counts.tokens / static_cast<double>(settings.tokens_per_step()),
                                      .context = settings.context,
                                      .grad_accum = plans.config().micro_batches,
                                      .loss_chunk = plans.loss_chunk(),
                                      .recomputed_blocks = plans.recomputed_blocks(),
                                      .offloaded_gib = static_cast<double>(plans.memory().offloaded) / kGibibyte};
    if (options.profile) calls = timer.profile(plans.step());
    positions = timer.last_batch().positions;
  }
  if (options.profile) result.profile = summarize(calls, Ceilings(*device, precision.dtype), positions);
  return result;
}

}  // namespace whelp
