#include "optim/adamw.h"

#include "graph/functions.h"

namespace whelp {
namespace {

VariableName count_name() { return {Role::optimizer_state, "adamw.count"}; }
VariableName moment_name(const char* moment, const Parameter& parameter) {
  return {Role::optimizer_state, std::string("adamw.") + moment + '.' + parameter.name};
}

}  // namespace

void add_adamw(std::span<const Update> updates, Value verdict, Value rate, const AdamWOptions& options) {
  Graph& graph = verdict.graph();
  op::AdamW attributes{options.beta1, options.beta2, options.epsilon};
  std::vector<AdamWTensor> tensors;
  for (const auto& [parameter, gradient] : updates) {
    const Value used = graph[parameter.value];
    const Value weight = graph.variable({Role::weight, parameter.name}, gradient.type());
    const Value m = graph.variable(moment_name("m", parameter), gradient.type());
    const Value v = graph.variable(moment_name("v", parameter), gradient.type());
    tensors.push_back({weight, gradient, m, v, used.id() == weight.id() ? Value{} : used});
    attributes.weight_decay.push_back(parameter.shape.size() > 1 || options.decay_vectors ? options.weight_decay : 0);
  }
  adamw(attributes, verdict, rate, graph.variable(count_name(), {DType::i32, {1}}), tensors);
}

std::vector<StateTensor> adamw_state(std::span<const Parameter> parameters) {
  std::vector<StateTensor> state{{count_name(), {1}}};
  for (const Parameter& parameter : parameters) {
    if (!parameter.trainable) continue;
    for (const char* moment : {"m", "v"}) state.push_back({moment_name(moment, parameter), parameter.shape});
  }
  return state;
}

}  // namespace whelp
