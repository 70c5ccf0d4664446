#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "graph/ops/rules.h"

namespace whelp {

Value zeros(Graph& graph, const TensorType& type) {
  const Value result = graph.declare(type);
  graph.append(op::Zeros{}, {}, {result});
  return result;
}

Value operator+(Value a, Value b) {
  require(is_float(a.dtype()) && a.type() == b.type(), op::Add::kTraits, "two float tensors of one type", {a, b});
  return emit(op::Add{}, {a, b}, a.type());
}

Value accumulate_into(Value sum, Value term) {
  require(sum.type() == term.type(), op::Add::kTraits, "two tensors of one type", {sum, term});
  for (Node& node : std::views::reverse(term.graph().nodes)) {
    const auto slot = std::ranges::find(node.outputs, term.id()) - node.outputs.begin();
    if (slot == std::ssize(node.outputs)) continue;
    if (!node.can_add_to(slot)) break;
    node.addends[slot] = sum.id();
    return term;
  }
  fail("a term of {} cannot be added in place", term.type());
}

void gradient_rule(const op::Add&, Backward& node) {
  node.give(0, node.dy());
  node.give(1, node.dy());
}

Value operator*(Value a, Value b) {
  require(is_float(a.dtype()) && a.type() == b.type(), op::Multiply::kTraits, "two float tensors of one type", {a, b});
  return emit(op::Multiply{}, {a, b}, a.type());
}

void gradient_rule(const op::Multiply&, Backward& node) {
  for (const int side : {0, 1}) {
    if (node.wants(side)) node.give(side, node.dy() * node.input(1 - side));
  }
}

Value operator*(Value x, float factor) {
  require(is_float(x.dtype()), op::Scale::kTraits, "a float tensor", {x});
  return factor == 1 ? x : emit(op::Scale{factor}, {x}, x.type());
}

void gradient_rule(const op::Scale& scale, Backward& node) { node.give(0, node.dy() * scale.factor); }

Value dropout(Value x, float rate) {
  require(is_float_matrix(x), op::Dropout::kTraits, "a float matrix", {x});
  Graph& graph = x.graph();
  const DropoutSite site = next_dropout_site(graph, rate);
  return site.active() ? emit(op::Dropout{site}, {x, graph[graph.dropout_key]}, x.type()) : x;
}

void gradient_rule(const op::Dropout& dropout, Backward& node) {
  node.give(0, emit(dropout, {node.dy(), node.input(1)}, node.dy().type()));
}

Value gelu(Value x) {
  require(is_float(x.dtype()), op::Gelu::kTraits, "a float tensor", {x});
  return emit(op::Gelu{}, {x}, x.type());
}

void gradient_rule(const op::Gelu&, Backward& node) {
  node.give(0, emit(op::GeluGrad{}, {node.dy(), node.input(0)}, node.dy().type()));
}

Value silu_gate(Value gate, Value up) {
  require(is_float(gate.dtype()) && gate.type() == up.type(), op::SiluGate::kTraits, "two float tensors of one type",
          {gate, up});
  return emit(op::SiluGate{}, {gate, up}, gate.type());
}

void gradient_rule(const op::SiluGate&, Backward& node) {
  Graph& graph = node.dy().graph();
  const Value dgate = graph.declare(node.dy().type());
  const Value dup = graph.declare(node.dy().type());
  graph.append(op::SiluGateGrad{}, {node.dy(), node.input(0), node.input(1)}, {dgate, dup});
  node.give(0, dgate);
  node.give(1, dup);
}

Value sum_rows(Value x) {
  require(is_float_matrix(x), op::SumRows::kTraits, "a float matrix", {x});
  return emit(op::SumRows{}, {x}, {full_precision(x.dtype()), {x.columns()}});
}

}  // namespace whelp
