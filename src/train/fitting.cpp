#include "train/fitting.h"

#include <algorithm>
#include <iterator>

#include "core/arithmetic.h"
#include "core/error.h"
#include "formats/messages.h"
#include "generate/decoder.h"
#include "generate/evaluator.h"

namespace whelp {
namespace {

std::string size_text(int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  return size < 0x1p30 ? fmt::format("{:.2f} MiB", size / 0x1p20) : fmt::format("{:.2f} GiB", size / 0x1p30);
}

[[noreturn]] void refuse_to_fit(const TrainMemory& need, int64_t budget, const Device& device,
                                const Settings& settings) {
  refuse(
      "the model does not fit in memory: even one sequence at a time needs {} (weights {}, gradients {}, optimizer {}, "
      "activations {}), and {} has {}{}; use a smaller model or {}{}",
      size_text(need.total), size_text(need.weights), size_text(need.gradients), size_text(need.optimizer),
      size_text(need.activations), device.info().id, size_text(budget),
      settings.max_memory > 0 ? " within --max-memory" : " free",
      settings.carry_state ? "--chunk"
      : settings.is_bdh()  ? "--context, or --carry-state"
                           : "--context",
      settings.has_base() && settings.lora == 0 && !settings.is_bdh() ? ", or --lora 16" : "");
}

}  // namespace

RunPlans::RunPlans(Device& device, const Architecture& model, const Settings& settings, const StepConfig& config)
    : config_(config) {
  config_.micro_batches = ceil_div(config.sharing.largest_share(settings.sequences_per_step()), sequences());
  plans_ = plan_step(device, model, config_);
  step_plans_ = plans_.size();
  plans_.push_back(plan_evaluation(device, model, config_.micro_batch));
  if (settings.sample_every == 0) return;
  const DecodingForm samples{.precision = config_.micro_batch.precision, .classes = model.vocabulary()};
  std::ranges::move(largest_decoding_plans(device, model, samples), std::back_inserter(plans_));
}

TrainMemory RunPlans::memory() const {
  MemoryNeed need(plans_);
  return {.weights = need.variable_bytes[Role::weight] + need.variable_bytes[Role::working_copy],
          .gradients = need.variable_bytes[Role::gradient],
          .optimizer = need.variable_bytes[Role::optimizer_state] + need.variable_bytes[Role::scaling],
          .activations = need.working_bytes + need.variable_bytes[Role::cache],
          .total = need.total_bytes()};
}

int64_t memory_budget(int64_t available, const Settings& settings) {
  return settings.max_memory > 0 ? std::min(available, static_cast<int64_t>(settings.max_memory * 0x1p30)) : available;
}

RunPlans fit_plans(Device& device, const Architecture& model, const Settings& settings, StepConfig config,
                   int64_t budget, const NoticeCallback& on_notice) {
  const int64_t micro_batch = config.micro_batch.sequences;
  const int64_t per_step = config.sharing.largest_share(settings.sequences_per_step());
  std::string obstacle;
  // Plans for fewer sequences where a single tensor would be too large for the device.
  const auto plan_at_most = [&](int64_t sequences) {
    for (;; sequences = ceil_div(sequences, 2)) {
      try {
        config.micro_batch.sequences = sequences;
        return RunPlans(device, model, settings, config);
      } catch (const Error& error) {
        if (sequences == 1) refuse("the model cannot run on {}: {}", device.info().id, error.what());
        obstacle = fmt::format("{} ({})", device.info().id, error.what());
      }
    }
  };

  RunPlans plans = plan_at_most(micro_batch);
  if (plans.memory().total > budget) {
    obstacle.clear();
    RunPlans least = plans.sequences() == 1 ? plans : plan_at_most(1);
    if (least.memory().total > budget && !config.recompute) {
      config.recompute = true;
      least = plan_at_most(1);
      if (least.memory().total <= budget) plans = plan_at_most(plans.sequences());
    }
    const int64_t least_bytes = least.memory().total;
    if (least_bytes > budget) refuse_to_fit(least.memory(), budget, device, settings);
    if (config.recompute && !settings.recompute) {
      notify(on_notice, "one sequence does not fit in {} of memory, so each block is computed twice (--recompute)",
             size_text(budget));
    }

    // Planning a shape can take a GPU's libraries a second. The need is nearly linear in the sequences, so the first
    // guess between one sequence and too many is seldom wrong.
    while (plans.memory().total > budget) {
      const int64_t bytes_each = ceil_div(plans.memory().total - least_bytes, plans.sequences() - 1);
      const int64_t most = 1 + (budget - least_bytes) / bytes_each;
      const int64_t even = ceil_div(per_step, ceil_div(per_step, most));
      plans = even == 1 ? least : plan_at_most(even);
    }
  }
  if (plans.sequences() < micro_batch) {
    notify(on_notice, "batches of {} do not fit {}: each {} takes its {} sequences in {} batches of {}", micro_batch,
           obstacle.empty() ? fmt::format("in {} of memory", size_text(budget)) : obstacle,
           config.sharing.ranks > 1 ? "rank" : "step", per_step, plans.config().micro_batches, plans.sequences());
  }
  return plans;
}

}  // namespace whelp
