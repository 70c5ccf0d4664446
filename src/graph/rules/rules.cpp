#include "graph/rules/rules.h"

#include <fmt/ranges.h>

#include <string>
#include <utility>

#include "core/error.h"

namespace whelp {

void require(bool holds, const op::Traits& operation, std::string_view needs, std::initializer_list<Value> given) {
  if (holds) return;
  std::vector<std::string> types;
  for (const Value& value : given) {
    if (value) types.push_back(format_as(value.type()));
  }
  fail("{} needs {}, but was given {}", operation.name, needs, fmt::join(types, ", "));
}

bool is_float_matrix(Value value) { return is_float(value.dtype()) && value.type().shape.size() == 2; }

bool is_variable(Value value) { return value.graph().values[value.id()].origin == Origin::variable; }

bool absent_or(Value value, const TensorType& type) { return !value || value.type() == type; }

Value emit(Operation operation, const std::vector<Value>& inputs, TensorType result) {
  Graph& graph = inputs.front().graph();
  const Value output = graph.declare(std::move(result));
  graph.append(std::move(operation), inputs, {output});
  return output;
}

DropoutSite next_dropout_site(Graph& graph, float rate) {
  if (!(rate >= 0 && rate < 1)) fail("dropout needs a rate in [0, 1), but was given {}", rate);
  if (rate == 0 || graph.dropout_key == kAbsent) return {};
  return {rate, graph.dropout_sites++};
}

bool Backward::wants(int input_index) const {
  const ValueId id = node_.inputs[input_index];
  return id != kAbsent && wanted_[id];
}

TensorType Backward::gradient_type(int input_index) const {
  const ValueInfo& info = graph_.values[node_.inputs[input_index]];
  return {info.origin == Origin::variable ? full_precision(info.type.dtype) : info.type.dtype, info.type.shape};
}

Value Backward::declare_if_wanted(int input_index) const {
  return wants(input_index) ? graph_.declare(gradient_type(input_index)) : Value{};
}

void Backward::give(int input_index, Value gradient) {
  if (!wants(input_index)) return;
  if (gradient.type() != gradient_type(input_index)) {
    fail("{} gives input {} a gradient of {}, where {} is needed", traits(node_.op).name, input_index, gradient.type(),
         gradient_type(input_index));
  }
  Value& sum = gradients_[node_.inputs[input_index]];
  sum = sum ? sum + gradient : gradient;
}

}  // namespace whelp
