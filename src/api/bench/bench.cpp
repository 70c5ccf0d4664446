#include "whelp/bench.h"

#include <algorithm>

#include "api/bench/decode.h"
#include "api/bench/finetune.h"
#include "api/bench/optimizer.h"
#include "api/bench/step.h"
#include "api/open_device.h"
#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "models/defined_model.h"
#include "models/loss.h"
#include "train/config/architecture_settings.h"
#include "train/config/resolve.h"
#include "train/config/settings_file.h"
#include "train/step/step.h"
#include "weights/weights.h"

namespace whelp {
namespace {

Batch random_batch(const Settings& settings, int64_t vocabulary, Random& random) {
  Batch batch = Batch::blank(settings.sequences_per_step(), settings.context);
  for (auto* ids : {&batch.tokens, &batch.targets}) {
    std::ranges::generate(*ids, [&] { return static_cast<int32_t>(random.below(vocabulary)); });
  }
  return batch;
}

BenchResult bench_training(const Settings& settings, const BenchOptions& options, const NoticeCallback& on_notice) {
  const Stopwatch since_start;
  const auto model = make_architecture(settings, preset_vocabulary(settings.model), options.definition);
  const auto [device, precision, cache] = open_device(options.device, on_notice);
  StepConfig config = make_step_config(settings, precision);
  config.micro_batch.loss_chunk =
      usual_chunk_tokens(config.micro_batch.tokens(), model->vocabulary(), precision.dtype, false);
  const std::vector<Plan> plans = plan_step(*device, *model, config);
  if (const int64_t need = MemoryNeed(plans).total_bytes(); need > device->available_bytes()) {
    refuse("{} needs {:.1f} GiB, but {} has {:.1f} GiB free: lower {}, or use {}", options.workload,
           static_cast<double>(need) / kGibibyte, device->info().id,
           static_cast<double>(device->available_bytes()) / kGibibyte, option("batch_size"), option("recompute", true));
  }

  BenchResult result{device->info().id, device->info().name, std::string(format_as(precision)), settings.batch_size};
  std::vector<TimedCall> calls;
  {
    Runtime runtime(*device);
    runtime.reserve(plans);
    initialize_weights(runtime, parameters_of(*model), settings.seed);
    TrainingStep step(runtime, plans, config);
    Random random(settings.seed);
    StepTimer timer(step, settings.lr, [&] { return random_batch(settings, model->vocabulary(), random); });
    timer.run_first_step();
    result.first_step_s = since_start.seconds();

    const double seconds = timer.median_seconds(options.should_stop);
    result.step_ms = 1e3 * seconds;
    result.tokens_per_s = static_cast<double>(settings.tokens_per_step()) / seconds;
    result.peak_gib = static_cast<double>(runtime.allocated_bytes()) / kGibibyte;
    if (options.profile) calls = timer.profile(plans);
  }
  // With the model gone, there is room to measure the ceilings.
  if (options.profile) result.profile = summarize(calls, Ceilings(*device, precision.dtype));
  return result;
}

}  // namespace

BenchResult bench(const BenchOptions& options, const NoticeCallback& on_notice) {
  if (options.definition && !is_preset(options.workload)) {
    refuse("a definition is timed at a preset's sizes: name a preset, not {}", quote(options.workload));
  }
  if (options.workload == "finetune") return bench_finetune(options, on_notice);
  if (options.lora != 0 || !options.lora_modules.empty() || options.max_memory != 0 || options.context != 0 ||
      options.row_length != 0) {
    refuse("{}, {}, {}, {} and {} are for the workload finetune: leave them out", option("lora"),
           option("lora_modules"), option("max_memory"), option("context"), option("row_length"));
  }
  if (options.workload == "decode" || options.workload == "prefill") return bench_decode(options, on_notice);
  if (!options.model.empty()) {
    refuse("{} is for the workloads finetune, decode and prefill; to time a preset's training, name it alone",
           option("model"));
  }
  SettingValues overrides{{"recompute", options.recompute}, {"precision", options.device.precision}};
  if (options.batch_size != 0) overrides["batch_size"] = options.batch_size;
  if (!options.optimizer.empty()) overrides["optimizer"] = options.optimizer;
  if (!options.quant.empty()) overrides["quant"] = options.quant;
  if (options.definition) overrides["architecture"] = architecture_name(defined_family(options.definition));
  if (options.workload == "optimizer") {
    return bench_optimizer(preset_settings("gpt2-124m", overrides), options, on_notice);
  }
  return bench_training(preset_settings(options.workload, overrides), options, on_notice);
}

}  // namespace whelp
