#include "whelp/bench.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <optional>
#include <utility>

#include "api/open_device.h"
#include "core/error.h"
#include "device/cost.h"
#include "models/weights.h"
#include "train/settings.h"

namespace whelp {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kRounds = 5;
constexpr double kSecondsPerRound = 0.25;
constexpr double kGibibyte = 1 << 30;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

double median(std::array<double, kRounds> values) {
  std::ranges::sort(values);
  return values[kRounds / 2];
}

/// Trains on fresh random tokens, reading each step's figures a step late as a real run does.
class RandomTraining {
 public:
  RandomTraining(TrainingStep& step, const Settings& settings, int64_t vocabulary)
      : step_(step), settings_(settings), vocabulary_(vocabulary) {}

  double seconds_per_step(int steps) {
    std::vector<Batch> batches(steps, Batch::blank(settings_.batch_size, settings_.context));
    for (Batch& batch : batches) {
      for (auto* ids : {&batch.tokens, &batch.targets}) {
        std::ranges::generate(*ids, [&] { return static_cast<int32_t>(random_.below(vocabulary_)); });
      }
    }
    const auto start = Clock::now();
    std::optional<PendingStep> pending;
    for (const Batch& batch : batches) {
      finish(std::exchange(pending, step_.run(batch, static_cast<float>(settings_.lr), Random(random_.bits()))));
    }
    finish(std::move(pending));
    return seconds_since(start) / steps;
  }

 private:
  static void finish(std::optional<PendingStep> pending) {
    if (pending && std::move(*pending).wait().skipped) fail("the gradients are not finite, so the times mean nothing");
  }

  TrainingStep& step_;
  const Settings& settings_;
  int64_t vocabulary_;
  Random random_{0};
};

/// The operation and the sizes that tell its uses apart.
std::string label_of(const Instruction& call) {
  const std::string_view name = traits(call.op).name;
  if (traits(call.op).mutates || std::holds_alternative<op::GradientClip>(call.op)) return std::string(name);
  const TensorType& first = call.inputs[0];
  const TensorType& result = call.outputs[0];
  return first == result ? fmt::format("{} {}", name, first) : fmt::format("{} {} -> {}", name, first, result);
}

/// For each node, the median of its times.
std::vector<double> node_seconds(TrainingStep& step) {
  std::array<std::vector<double>, kRounds> runs;
  for (std::vector<double>& run : runs) run = step.profile(0);
  std::vector<double> medians(runs[0].size());
  for (size_t node = 0; node < medians.size(); ++node) {
    std::array<double, kRounds> times{};
    std::ranges::transform(runs, times.begin(), [&](const std::vector<double>& run) { return run[node]; });
    medians[node] = median(times);
  }
  return medians;
}

std::vector<OperationTime> summarize(const Plan& plan, const std::vector<double>& seconds, const Ceilings& ceilings) {
  std::map<std::string, OperationTime> by_label;
  for (size_t node = 0; node < seconds.size(); ++node) {
    const Instruction call = plan.instruction(node);
    const std::string label = label_of(call);
    OperationTime& row = by_label[label];
    row = {label, row.calls + 1, row.ms + 1e3 * seconds[node], row.floor_ms + 1e3 * ceilings.floor_seconds(Cost(call))};
  }
  std::vector<OperationTime> rows;
  rows.reserve(by_label.size());
  for (auto& [label, row] : by_label) rows.push_back(std::move(row));
  std::ranges::sort(rows, std::greater{}, &OperationTime::ms);
  return rows;
}

}  // namespace

BenchResult bench(const BenchOptions& options, const NoticeCallback& on_notice) {
  const auto start = Clock::now();
  SettingValues overrides{{"recompute", options.recompute}};
  if (options.batch_size != 0) overrides["batch_size"] = options.batch_size;
  const Settings settings = preset_settings(options.workload, overrides);
  const auto model = make_architecture(settings, preset_vocabulary(options.workload));

  const auto [device, precision, cache] = open_device(options.device, on_notice);
  const StepConfig config = make_step_config(settings, precision);
  const std::vector<Plan> plans = plan_step(*device, *model, config);
  if (const int64_t need = MemoryNeed(plans).total_bytes(); need > device->available_bytes()) {
    refuse("{} needs {:.1f} GiB, but {} has {:.1f} GiB free: lower --batch-size, or use --recompute", options.workload,
           static_cast<double>(need) / kGibibyte, device->info().id,
           static_cast<double>(device->available_bytes()) / kGibibyte);
  }

  BenchResult result{device->info().id, device->info().name, std::string(format_as(precision)), settings.batch_size};
  std::vector<double> seconds;
  {
    Runtime runtime(*device);
    runtime.reserve(plans);
    initialize_weights(runtime, parameters_of(*model), settings.seed);
    TrainingStep step(runtime, plans, config);
    RandomTraining training(step, settings, model->vocabulary());
    training.seconds_per_step(1);
    result.first_step_s = seconds_since(start);

    const int steps = static_cast<int>(std::clamp(kSecondsPerRound / training.seconds_per_step(2), 1.0, 100.0));
    training.seconds_per_step(steps);
    std::array<double, kRounds> rounds{};
    for (double& round : rounds) round = training.seconds_per_step(steps);
    result.step_ms = 1e3 * median(rounds);
    result.tokens_per_s = static_cast<double>(settings.tokens_per_step()) / median(rounds);
    result.peak_gib = static_cast<double>(runtime.allocated_bytes()) / kGibibyte;
    if (options.profile) seconds = node_seconds(step);
  }
  // With the model gone, there is room to measure the ceilings.
  if (options.profile) result.profile = summarize(plans.front(), seconds, Ceilings(*device, precision.dtype));
  return result;
}

}  // namespace whelp
