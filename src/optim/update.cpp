#include "optim/update.h"

#include <fmt/format.h>

namespace whelp {

UpdateInputs inputs_with_state(const OptimizerStep& step, const StateNames& names) {
  Graph& graph = step.lr.graph();
  const auto state = [&](const std::string& name, const Shape& shape, const TensorType& type) {
    return graph.state({{Role::optimizer_state, fmt::format("{}.{}", names.optimizer, name)}, shape}, type);
  };
  UpdateInputs inputs{step.clipping, step.lr};
  if (names.count != nullptr) inputs.count = state(names.count, {1}, {DType::i32, {1}});
  for (const Optimized& tensor : step.tensors) {
    const auto moment = [&](const char* name) {
      return name != nullptr ? state(name + ('.' + tensor.name), tensor.shape, tensor.weight.type()) : Value{};
    };
    inputs.tensors.push_back({tensor.weight, tensor.gradient, moment(names.m), moment(names.v), tensor.copy});
  }
  return inputs;
}

op::Update decays_of(const OptimizerStep& step) {
  op::Update update;
  for (const Optimized& tensor : step.tensors) update.weight_decay.push_back(tensor.weight_decay);
  return update;
}

void add_adamw_step(const AdamWRule& rule, const OptimizerStep& step, float lr_factor) {
  update(op::AdamW{{decays_of(step).weight_decay, lr_factor}, rule},
         inputs_with_state(step, {"adamw", "count", "m", "v"}));
}

}  // namespace whelp
