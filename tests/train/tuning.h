#pragma once

#include <algorithm>
#include <list>

#include "models/lora.h"
#include "models/trainable_tokens.h"
#include "train/step/step.h"
#include "weights/weights.h"

namespace whelp::testing {

/// Biases, norms and LoRA's B are random too, as after some training, so that every path carries a gradient. What is
/// frozen comes in bf16, as published models do.
inline void write_random_weights(Runtime& runtime, const Architecture& model) {
  std::list<HostTensor> drawn;
  load_weights(runtime, parameters_of(model), [&](const Parameter& parameter) -> TensorView {
    HostTensor weight = HostTensor::zeros({DType::f32, parameter.shape});
    Random(5).fork(parameter.name).fill_normal(weight.as<float>(), parameter.init.mean, 0.1F);
    return drawn.emplace_back(weight.to(parameter.trainable ? DType::f32 : DType::bf16));
  });
  if (!model.trainable_tokens().empty()) write_token_selector(runtime, model.vocabulary(), model.trainable_tokens());
}

/// A model in training, from write_random_weights.
class Tuning {
 public:
  Tuning(Device& device, const Architecture& model, const StepConfig& config)
      : plans_(plan_step(device, model, config)), runtime_(device), step_(initialized(model), plans_, config) {}

  StepFigures step(const Batch& batch) { return step_.run(batch, 3e-3F, Random(++steps_)).wait(); }

  /// Every variable of a role, end to end.
  [[nodiscard]] std::vector<double> all(Role role) const {
    std::vector<double> values;
    for (const auto& [name, tensor] : runtime_.variables()) {
      if (name.role == role) std::ranges::copy(runtime_.read(name, tensor.shape).values(), back_inserter(values));
    }
    return values;
  }
  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  [[nodiscard]] MemoryNeed need() const { return MemoryNeed(plans_); }

 private:
  Runtime& initialized(const Architecture& model) {
    runtime_.reserve(plans_);
    write_random_weights(runtime_, model);
    return runtime_;
  }

  std::vector<Plan> plans_;
  Runtime runtime_;
  TrainingStep step_;
  uint64_t steps_ = 0;
};

}  // namespace whelp::testing
