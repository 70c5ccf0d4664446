#include "train/run/memory_fitting.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "models/loss.h"
#include "train/config/architecture_settings.h"

// A plan takes a tenth of a second to make, or a second where a GPU's library compiles for its shape. But memory and
// time are nearly linear in the micro-batch and in the recomputed blocks. So only the extremes are planned, the choice
// is made between them by interpolation, and then it is checked.

namespace whelp {
namespace {

/// Where memory is short, the logits get this share of it, and less only if nothing fits then.
constexpr int64_t kLogitsShare = 16;

std::string size_text(int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  return size < 0x1p30 ? fmt::format("{:.2f} MiB", size / 0x1p20) : fmt::format("{:.2f} GiB", size / 0x1p30);
}

struct Choice {
  int64_t sequences = 1;
  GradientCheckpointing checkpointing;
};

/// Of one micro-batch.
struct Price {
  double device_bytes, host_bytes, seconds;
};

Price between(const Price& a, const Price& b, double share) {
  return {std::lerp(a.device_bytes, b.device_bytes, share), std::lerp(a.host_bytes, b.host_bytes, share),
          std::lerp(a.seconds, b.seconds, share)};
}

/// The prices of one recomputation, with the fewest sequences and with the most.
struct PriceLine {
  Price fewest, most;
};

class MemoryFitter {
 public:
  MemoryFitter(Device& device, const Architecture& model, const Settings& settings, const StepConfig& config,
               const MemoryLimits& limits)
      : device_(device), model_(model), settings_(settings), config_(config), limits_(limits) {}

  /// With fewer sequences where a single tensor would be too large for the device.
  RunPlans plan(Choice choice) {
    for (;; choice.sequences = ceil_div(choice.sequences, 2)) {
      try {
        StepConfig config = config_;
        config.micro_batch.sequences = choice.sequences;
        config.checkpointing = choice.checkpointing;
        return {device_, model_, settings_, config};
      } catch (const Error& error) {
        if (choice.sequences == 1) refuse("the model cannot run on {}: {}", device_.info().id, error);
        obstacle = phrase("{} ({})", device_.info().id, error);
      }
    }
  }

  [[nodiscard]] bool fits(const RunPlans& plans) const {
    return plans.memory().total <= limits_.device_bytes && plans.memory().offloaded <= limits_.host_bytes;
  }

  /// Whether that has made the loss's chunks smaller.
  bool shrink_logits_to(int64_t bytes) {
    PassShape& shape = config_.micro_batch;
    const int64_t most = chunk_tokens_within(bytes, model_.vocabulary(), shape.precision);
    if (most >= (shape.loss_chunk > 0 ? shape.loss_chunk : shape.tokens())) return false;
    shape.loss_chunk = most;
    return true;
  }

  /// The fastest that fits, with `fewest` to `most` sequences. If none does, the smallest.
  RunPlans search(int64_t fewest, int64_t most) {
    fewest_ = fewest;
    most_ = most;
    const GradientCheckpointing all{GradientCheckpointing::kAllBlocks};
    RunPlans smallest = plan({fewest, all});
    blocks_ = smallest.blocks();
    recomputing_ = prices(smallest);
    keeping_ = settings_.recompute ? recomputing_ : prices(plan({fewest, {}}));
    if (device_.info().rates.offload_bytes_per_second > 0) {
      RunPlans offloading = plan({fewest, {all.blocks, true}});
      offloading_ = prices(offloading);
      if (!fits(smallest) && offloading.memory().offloaded <= limits_.host_bytes) smallest = std::move(offloading);
    }
    if (!fits(smallest)) return smallest;

    auto room = static_cast<double>(limits_.device_bytes);
    while (const std::optional<Offer> offer = fastest_within(room)) {
      RunPlans plans = plan(offer->choice);
      if (fits(plans)) return plans;
      room = offer->price.device_bytes - std::max<double>(plans.memory().total - limits_.device_bytes, 1);
    }
    return smallest;
  }

  /// Why the device takes fewer sequences, if that is not for lack of memory.
  Phrase obstacle;

 private:
  struct Offer {
    Choice choice;
    Price price;
    double step_seconds;
  };

  [[nodiscard]] Price price_of(const RunPlans& plans) const {
    return {static_cast<double>(plans.memory().total), static_cast<double>(plans.memory().offloaded),
            plans.pass_seconds(device_.info().rates)};
  }

  PriceLine prices(const RunPlans& with_fewest) {
    const Price first = price_of(with_fewest);
    return {first, most_ == fewest_ ? first : price_of(plan({most_, with_fewest.config().checkpointing}))};
  }

  [[nodiscard]] std::optional<Offer> fastest_within(double room) const {
    const int64_t per_step = config_.data_parallel.largest_share(settings_.sequences_per_step());
    std::optional<Offer> best;
    for (int64_t sequences = most_; sequences >= fewest_; --sequences) {
      const int64_t passes = ceil_div(per_step, sequences);
      if (sequences > fewest_ && ceil_div(per_step, sequences - 1) == passes) continue;
      const double share = static_cast<double>(sequences - fewest_) / std::max<double>(most_ - fewest_, 1);
      const auto at = [&](const PriceLine& line) { return between(line.fewest, line.most, share); };
      for (const bool offloads : {false, true}) {
        if (offloads && !offloading_) continue;
        for (int64_t blocks = settings_.recompute ? blocks_ : 0; blocks <= blocks_; ++blocks) {
          const Price price = between(at(keeping_), at(offloads ? *offloading_ : recomputing_),
                                      static_cast<double>(blocks) / std::max<double>(blocks_, 1));
          const double seconds = static_cast<double>(passes) * price.seconds;
          if (price.device_bytes > room || price.host_bytes > static_cast<double>(limits_.host_bytes)) continue;
          if (!best || seconds < best->step_seconds) best = {{sequences, {blocks, offloads}}, price, seconds};
          break;
        }
      }
    }
    return best;
  }

  Device& device_;
  const Architecture& model_;
  const Settings& settings_;
  StepConfig config_;
  MemoryLimits limits_;

  // Of a search.
  int64_t fewest_ = 1;
  int64_t most_ = 1;
  int64_t blocks_ = 0;
  PriceLine keeping_{}, recomputing_{};
  std::optional<PriceLine> offloading_;
};

/// What would make the weights take less, as the end of a list.
Phrase lighter_weights(const Architecture& model, const Settings& settings) {
  if (!settings.has_base() || !model.family().takes_lora || !model.blocks().empty()) return "";
  const Phrase blocks = option("quant", "q4_k_m");
  return model.lora() ? phrase(", or {}", blocks) : phrase(", or {}, perhaps with {}", option("lora", 16), blocks);
}

[[noreturn]] void refuse_to_fit(const TrainMemory& need, int64_t budget, const Device& device,
                                const Architecture& model, const Settings& settings) {
  refuse(
      "the model does not fit in memory: even one sequence at a time needs {} (weights {}, gradients {}, optimizer {}, "
      "activations {}), and {} has {}{}; use a smaller model or {}{}",
      size_text(need.total), size_text(need.weights), size_text(need.gradients), size_text(need.optimizer),
      size_text(need.activations), device.info().id, size_text(budget),
      settings.max_memory > 0 ? phrase(" within {}", option("max_memory")) : " free",
      settings.carry_state                ? option("chunk")
      : family_of(settings).carries_state ? phrase("{}, or {}", option("context"), option("carry_state", true))
                                          : option("context"),
      lighter_weights(model, settings));
}

}  // namespace

int64_t memory_budget(int64_t available, const Settings& settings) {
  return settings.max_memory > 0 ? std::min(available, static_cast<int64_t>(settings.max_memory * 0x1p30)) : available;
}

RunPlans fit_to_memory(Device& device, const Architecture& model, const Settings& settings, const StepConfig& config,
                       const MemoryLimits& limits, const NoticeCallback& on_notice) {
  MemoryFitter fitter(device, model, settings, config, limits);
  RunPlans plans = fitter.plan({config.micro_batch.sequences, config.checkpointing});
  const int64_t most = plans.sequences();
  const std::string in_memory = fmt::format("in {} of memory", size_text(limits.device_bytes));
  if (!fitter.fits(plans) && limits.keeps_rounding) plans = fitter.search(most, most);
  if (!fitter.fits(plans)) {
    int64_t logit_bytes = limits.device_bytes / kLogitsShare;
    fitter.shrink_logits_to(logit_bytes);
    plans = fitter.search(1, most);
    while (!fitter.fits(plans) && logit_bytes > 0) {
      logit_bytes /= 4;
      if (fitter.shrink_logits_to(logit_bytes)) plans = fitter.search(1, most);
    }
  }
  if (!fitter.fits(plans)) refuse_to_fit(plans.memory(), limits.device_bytes, device, model, settings);

  if (plans.sequences() < config.micro_batch.sequences) {
    notify(on_notice, "batches of {} do not fit {}: each {} takes its {} sequences in {} batches of {}",
           config.micro_batch.sequences, plans.sequences() < most ? Phrase(in_memory) : fitter.obstacle,
           config.data_parallel.ranks > 1 ? "rank" : "step",
           config.data_parallel.largest_share(settings.sequences_per_step()), plans.config().micro_batches,
           plans.sequences());
  }
  const int64_t wanted_chunk = largest_chunk(config.micro_batch.loss_chunk, plans.config().micro_batch.tokens());
  if (plans.loss_chunk() > 0 && plans.loss_chunk() != wanted_chunk) {
    notify(on_notice, "to fit {}, the output head takes at most {} tokens at a time", in_memory, plans.loss_chunk());
  }
  if (plans.recomputed_blocks() > 0 && !settings.recompute) {
    notify(on_notice, "to fit {}, {} of the {} blocks {} computed twice (gradient checkpointing)", in_memory,
           plans.recomputed_blocks(), plans.blocks(), plans.recomputed_blocks() == 1 ? "is" : "are");
  }
  if (plans.memory().offloaded > 0) {
    notify(on_notice, "to fit {}, {} of checkpoints are offloaded to the host", in_memory,
           size_text(plans.memory().offloaded));
  }
  return plans;
}

}  // namespace whelp
