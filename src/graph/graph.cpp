#include "graph/graph.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/error.h"
#include "graph/memory_planner.h"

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

bool Node::can_add_to(size_t output) const {
  return (traits(op).addable_outputs >> output & 1U) != 0 && addends[output] == kAbsent;
}

Graph& Value::graph() const {
  if (!*this) fail("an absent value was given where one is needed");
  return *graph_;
}

Value Graph::operator[](ValueId id) { return {*this, id}; }

Value Graph::declare(TensorType type) {
  if (std::ranges::any_of(type.shape, [](int64_t size) { return size <= 0; })) fail("{} has no elements", type);
  if (type.columns() % block_of(type.dtype) != 0) fail("the rows of {} are not whole blocks", type);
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

bool can_stack(std::span<const Value> parts) {
  const auto row_of = [](Value part) {
    TensorType row = part.type();
    row.shape[0] = 1;
    return row;
  };
  return std::ranges::all_of(parts, [&](Value part) {
    return row_of(part) == row_of(parts.front()) && part.type().bytes() % kTensorAlignment == 0;
  });
}

Value Graph::stack(std::span<const Value> parts) {
  if (parts.size() == 1) return parts.front();
  VariableName name{name_of(parts.front().id()).role};
  TensorType whole = parts.front().type();
  whole.shape[0] = 0;
  std::vector<ValueId> ids;
  for (const Value& part : parts) {
    name.name += (ids.empty() ? "" : "+") + name_of(part.id()).name;
    whole.shape[0] += part.type().shape[0];
    ids.push_back(part.id());
  }
  if (!can_stack(parts)) fail("the variables '{}' cannot be stacked", name.name);
  const Value value = variable(name, whole);
  stacks[value.id()] = std::move(ids);
  return value;
}

const VariableName& Graph::name_of(ValueId variable) const {
  const auto found = std::ranges::find(variables, variable, [](const auto& entry) { return entry.second; });
  if (found == variables.end()) fail("{} is not a variable", values[variable].type);
  return found->first;
}

std::vector<ValueId> Graph::parts_of(ValueId id) const {
  const auto found = stacks.find(id);
  return found == stacks.end() ? std::vector{id} : found->second;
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
  const VariableName name{type.dtype == full_precision(type.dtype) ? Role::weight : Role::working_copy, parameter.name};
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
