#include "graph/graph.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/error.h"

namespace whelp {

const op::Traits& traits(const Operation& operation) {
  return operation.visit([](const auto& kind) -> const op::Traits& { return kind.kTraits; });
}

std::vector<ValueId> Node::reads() const {
  std::vector<ValueId> ids = inputs;
  ids.insert(ids.end(), addends.begin(), addends.end());
  std::erase(ids, kAbsent);
  return ids;
}

Graph& Value::graph() const {
  if (!*this) fail("an absent value was given where one is needed");
  return *graph_;
}

Value Graph::operator[](ValueId id) { return {*this, id}; }

Value Graph::declare(TensorType type) {
  if (std::ranges::any_of(type.shape, [](int64_t size) { return size <= 0; })) fail("{} has no elements", type);
  values.push_back({std::move(type)});
  return {*this, static_cast<ValueId>(values.size() - 1)};
}

Value Graph::input(const std::string& name, TensorType type) {
  if (inputs.contains(name)) fail("the graph already has an input '{}'", name);
  const Value value = declare(std::move(type));
  values[value.id()].origin = Origin::input;
  inputs[name] = value.id();
  return value;
}

void Graph::output(const std::string& name, Value value) {
  if (&value.graph() != this) fail("output '{}' belongs to another graph", name);
  if (!outputs.emplace(name, value.id()).second) fail("the graph already has an output '{}'", name);
}

Value Graph::variable(const VariableName& name, TensorType type) {
  if (const auto known = variables.find(name); known != variables.end()) {
    const Value value = (*this)[known->second];
    if (value.type() != type) fail("variable '{}' is {} and cannot also be {}", name.name, value.type(), type);
    return value;
  }
  const Value value = declare(std::move(type));
  values[value.id()].origin = Origin::variable;
  variables[name] = value.id();
  return value;
}

void Graph::store(Value variable, Value value) {
  if (variable.type() != value.type()) fail("store: {} does not fit a variable of {}", value.type(), variable.type());
  ValueInfo& info = values[value.id()];
  if (values[variable.id()].origin != Origin::variable || info.origin != Origin::node || info.home != kAbsent) {
    fail("store: it takes a variable, and a computed value that is stored nowhere else");
  }
  info.home = variable.id();
}

Value Graph::parameter(Parameter parameter, TensorType type) {
  const VariableName name{type.dtype == wide(type.dtype) ? Role::weight : Role::working_copy, parameter.name};
  const bool known = variables.contains(name);
  const Value value = variable(name, std::move(type));
  parameter.value = value.id();
  if (!known) parameters.push_back(std::move(parameter));
  return value;
}

Value Graph::state(StateTensor state, TensorType type) {
  const bool known = variables.contains(state.name);
  const Value value = variable(state.name, std::move(type));
  if (!known) states.push_back(std::move(state));
  return value;
}

void Graph::enable_dropout(const std::string& name) {
  dropout_key = input(name, {DType::i32, {sizeof(DropoutKey) / sizeof(int32_t)}}).id();
}

void Graph::append(Operation operation, const std::vector<Value>& node_inputs, const std::vector<Value>& node_outputs) {
  Node node{.op = std::move(operation), .addends = std::vector(node_outputs.size(), kAbsent)};
  for (const Value& value : node_inputs) {
    if (value && &value.graph() != this) fail("{}: its inputs belong to different graphs", traits(node.op).name);
    node.inputs.push_back(value.id());
  }
  std::ranges::transform(node_outputs, std::back_inserter(node.outputs), &Value::id);
  nodes.push_back(std::move(node));
}

}  // namespace whelp
