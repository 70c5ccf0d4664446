#include "api/bench/step.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace whelp {
namespace {

bool was_skipped(std::optional<PendingStep> pending) {
  if (!pending) return false;
  const StepFigures figures = std::move(*pending).wait();
  if (figures.skipped && figures.loss_scale <= 1) fail("the gradients are not finite, so the times mean nothing");
  return figures.skipped;
}

}  // namespace

StepTimer::StepTimer(TrainingStep& step, double learning_rate, std::function<Batch()> next_batch)
    : step_(step), learning_rate_(static_cast<float>(learning_rate)), next_batch_(std::move(next_batch)) {}

double StepTimer::median_seconds(const std::function<bool()>& should_stop) {
  const auto seconds_per_step = [&](int steps) {
    std::optional<double> seconds;
    while (!seconds) seconds = try_steps(steps);
    return *seconds;
  };
  return median_step_seconds(seconds_per_step, should_stop);
}

std::vector<TimedCall> StepTimer::profile(std::span<const Plan> plans) {
  std::vector<TimedCall> calls;
  for (size_t index = 0; index < plans.size(); ++index) {
    const std::vector<TimedCall> once = time_calls(plans[index], [&] { return step_.profile(index); });
    for (const size_t run : step_.last_stages()[index]) {
      const Stage& stage = plans[index].stages[run];
      calls.insert(calls.end(), once.begin() + stage.first, once.begin() + stage.end);
    }
  }
  return calls;
}

std::optional<double> StepTimer::try_steps(int steps) {
  batches_.resize(steps);
  std::ranges::generate(batches_, next_batch_);
  const Stopwatch stopwatch;
  std::optional<PendingStep> pending;
  bool skipped = false;
  for (const Batch& batch : batches_) {
    skipped |= was_skipped(std::exchange(pending, step_.run(batch, learning_rate_, Random(dropout_.bits()))));
  }
  skipped |= was_skipped(std::move(pending));
  return skipped ? std::nullopt : std::optional(stopwatch.seconds() / steps);
}

}  // namespace whelp
