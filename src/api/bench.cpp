#include "whelp/bench.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "api/bench_decode.h"
#include "api/bench_optimizer.h"
#include "api/open_device.h"
#include "api/timing.h"
#include "core/error.h"
#include "models/weights.h"
#include "train/architecture_settings.h"

namespace whelp {
namespace {

/// Trains on fresh random tokens, reading each step's figures a step late as a real run does.
class RandomTraining {
 public:
  RandomTraining(TrainingStep& step, const Settings& settings, int64_t vocabulary)
      : step_(step), settings_(settings), vocabulary_(vocabulary) {}

  /// Nothing if a step overflowed, as some do while the loss scale settles: such a step does less work.
  std::optional<double> try_steps(int steps) {
    std::vector<Batch> batches(steps, Batch::blank(settings_.sequences_per_step(), settings_.context));
    for (Batch& batch : batches) {
      for (auto* ids : {&batch.tokens, &batch.targets}) {
        std::ranges::generate(*ids, [&] { return static_cast<int32_t>(random_.below(vocabulary_)); });
      }
    }
    const Stopwatch stopwatch;
    const auto rate = static_cast<float>(settings_.lr);
    std::optional<PendingStep> pending;
    bool skipped = false;
    for (const Batch& batch : batches) {
      skipped |= was_skipped(std::exchange(pending, step_.run(batch, rate, Random(random_.bits()))));
    }
    skipped |= was_skipped(std::move(pending));
    return skipped ? std::nullopt : std::optional(stopwatch.seconds() / steps);
  }

  double seconds_per_step(int steps) {
    std::optional<double> seconds;
    while (!seconds) seconds = try_steps(steps);
    return *seconds;
  }

 private:
  static bool was_skipped(std::optional<PendingStep> pending) {
    if (!pending) return false;
    const StepFigures figures = std::move(*pending).wait();
    if (figures.skipped && figures.loss_scale <= 1) fail("the gradients are not finite, so the times mean nothing");
    return figures.skipped;
  }

  TrainingStep& step_;
  const Settings& settings_;
  int64_t vocabulary_;
  Random random_{0};
};

/// All that a step runs. With accumulation, the second plan runs for every micro-batch but the first.
std::vector<TimedCall> time_step(TrainingStep& step, std::span<const Plan> plans, int64_t micro_batches) {
  std::vector<TimedCall> calls;
  for (size_t index = 0; index < plans.size(); ++index) {
    const std::vector<TimedCall> own = time_calls(plans[index], [&] { return step.profile(index); });
    const int64_t runs = index == 1 && micro_batches > 1 ? micro_batches - 1 : 1;
    for (int64_t run = 0; run < runs; ++run) std::ranges::copy(own, std::back_inserter(calls));
  }
  return calls;
}

BenchResult bench_training(const Settings& settings, const BenchOptions& options, const NoticeCallback& on_notice) {
  const Stopwatch since_start;
  const auto model = make_architecture(settings, preset_vocabulary(settings.model));
  const auto [device, precision, cache] = open_device(options.device, on_notice);
  const StepConfig config = make_step_config(settings, precision);
  const std::vector<Plan> plans = plan_step(*device, *model, config);
  if (const int64_t need = MemoryNeed(plans).total_bytes(); need > device->available_bytes()) {
    refuse("{} needs {:.1f} GiB, but {} has {:.1f} GiB free: lower --batch-size, or use --recompute", options.workload,
           static_cast<double>(need) / kGibibyte, device->info().id,
           static_cast<double>(device->available_bytes()) / kGibibyte);
  }

  BenchResult result{device->info().id, device->info().name, std::string(format_as(precision)), settings.batch_size};
  std::vector<TimedCall> calls;
  {
    Runtime runtime(*device);
    runtime.reserve(plans);
    initialize_weights(runtime, parameters_of(*model), settings.seed);
    TrainingStep step(runtime, plans, config);
    RandomTraining training(step, settings, model->vocabulary());
    training.try_steps(1);
    result.first_step_s = since_start.seconds();

    const double seconds = median_step_seconds([&](int steps) { return training.seconds_per_step(steps); });
    result.step_ms = 1e3 * seconds;
    result.tokens_per_s = static_cast<double>(settings.tokens_per_step()) / seconds;
    result.peak_gib = static_cast<double>(runtime.allocated_bytes()) / kGibibyte;
    if (options.profile) calls = time_step(step, plans, config.micro_batches);
  }
  // With the model gone, there is room to measure the ceilings.
  if (options.profile) result.profile = summarize(calls, Ceilings(*device, precision.dtype));
  return result;
}

}  // namespace

BenchResult bench(const BenchOptions& options, const NoticeCallback& on_notice) {
  if (options.workload == "decode") return bench_decode(options, on_notice);
  if (!options.model.empty()) refuse("--model is for the workload decode; to time training, name the preset alone");
  SettingValues overrides{{"recompute", options.recompute}, {"precision", options.device.precision}};
  if (options.batch_size != 0) overrides["batch_size"] = options.batch_size;
  if (!options.optimizer.empty()) overrides["optimizer"] = options.optimizer;
  if (!options.quant.empty()) overrides["quant"] = options.quant;
  if (options.workload == "optimizer") {
    return bench_optimizer(preset_settings("gpt2-124m", overrides), options, on_notice);
  }
  return bench_training(preset_settings(options.workload, overrides), options, on_notice);
}

}  // namespace whelp
