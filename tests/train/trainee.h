#pragma once

#include <algorithm>
#include <memory>

#include "support/models.h"
#include "train/step/step.h"
#include "weights/weights.h"

namespace whelp::testing {

/// A fresh model in training, always from the same weights.
class Trainee {
 public:
  Trainee(Device& device, const StepConfig& config, const Gpt2Config& sizes)
      : Trainee(std::make_shared<Gpt2>(sizes), device, config) {}
  Trainee(Device& device, const StepConfig& config, const BdhConfig& sizes)
      : Trainee(std::make_shared<Bdh>(sizes), device, config) {}

  StepFigures step(const Batch& batch) { return step_.run(batch, 3e-3F, Random(++steps_)).wait(); }

  /// Every variable of a role, padding included, end to end.
  [[nodiscard]] std::vector<double> all(Role role) const {
    std::vector<double> values;
    for (const auto& [name, tensor] : runtime_.variables()) {
      if (name.role == role) std::ranges::copy(runtime_.read(name, tensor.shape).values(), back_inserter(values));
    }
    return values;
  }
  Runtime& runtime() { return runtime_; }
  [[nodiscard]] MemoryNeed need() const { return MemoryNeed(plans_); }

 private:
  Trainee(std::shared_ptr<const Architecture> model, Device& device, const StepConfig& config)
      : model_(std::move(model)),
        plans_(plan_step(device, *model_, config)),
        runtime_(device),
        step_(initialized(), plans_, config) {}

  Runtime& initialized() {
    runtime_.reserve(plans_);
    initialize_weights(runtime_, parameters_of(*model_), 3);
    return runtime_;
  }

  std::shared_ptr<const Architecture> model_;
  std::vector<Plan> plans_;
  Runtime runtime_;
  TrainingStep step_;
  uint64_t steps_ = 0;
};

}  // namespace whelp::testing
