#include "train/run/run_plans.h"

#include <algorithm>
#include <iterator>

#include "core/arithmetic.h"
#include "device/cost.h"
#include "infer/decoder.h"
#include "infer/evaluator.h"
#include "models/loss.h"

namespace whelp {
namespace {

TrainMemory memory_of(std::span<const Plan> plans) {
  MemoryNeed need(plans);
  return {.weights = need.variable_bytes[Role::weight] + need.variable_bytes[Role::working_copy],
          .gradients = need.variable_bytes[Role::gradient],
          .optimizer = need.variable_bytes[Role::optimizer_state] + need.variable_bytes[Role::scaling],
          .activations = need.working_bytes + need.variable_bytes[Role::cache],
          .total = need.total_bytes(),
          .offloaded = need.variable_bytes[Role::offloaded]};
}

}  // namespace

RunPlans::RunPlans(Device& device, const Architecture& model, const Settings& settings, const StepConfig& config)
    : config_(config) {
  config_.micro_batches = ceil_div(config.data_parallel.largest_share(settings.sequences_per_step()), sequences());
  plans_ = plan_step(device, model, config_);
  step_plans_ = plans_.size();
  plans_.push_back(plan_evaluation(device, model, config_.micro_batch));
  if (settings.sample_every > 0) {
    const DecodingForm samples{.precision = config_.micro_batch.precision, .classes = model.vocabulary()};
    std::ranges::move(largest_decoding_plans(device, model, samples), std::back_inserter(plans_));
  }
  memory_ = memory_of(plans_);
}

int64_t RunPlans::loss_chunk() const {
  const PassShape& shape = config_.micro_batch;
  return plans_.front().stages.size() > 1 ? largest_chunk(shape.loss_chunk, shape.tokens()) : 0;
}

/// The output head and the optimizer cost a step the same however it is cut, so they are left out where that is easy.
double RunPlans::pass_seconds(const NominalRates& rates) const {
  const Plan& plan = plans_[config_.passes() > 1 ? 1 : 0];
  double seconds = 0;
  double copies_end = 0;
  for (const Stage& stage : plan.stages) {
    for (int index = stage.first; index < stage.end && !stage.repeats; ++index) {
      const Instruction call = plan.instruction(index);
      seconds += rates.launch_seconds;
      if (call.op.is<op::StartOffload>() || call.op.is<op::StartReload>()) {
        copies_end = seconds + static_cast<double>(call.inputs[0].bytes()) / rates.offload_bytes_per_second;
      } else if (call.op.is<op::AwaitCopies>()) {
        seconds = std::max(seconds, copies_end);
      } else if (!traits(call.op).mutates) {
        const Cost cost(call);
        seconds += std::max(cost.flops / rates.flops_per_second, cost.bytes / rates.bytes_per_second);
      }
    }
  }
  return seconds;
}

}  // namespace whelp
