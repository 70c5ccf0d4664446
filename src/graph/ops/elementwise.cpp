#include "graph/ops/rules.h"

namespace whelp {

Value operator+(Value a, Value b) {
  require(is_float(a.dtype()) && a.type() == b.type(), op::Add::kTraits, "two float tensors of one type", {a, b});
  return emit(op::Add{}, {a, b}, a.type());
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

Value sum_rows(Value x) {
  require(is_float_matrix(x), op::SumRows::kTraits, "a float matrix", {x});
  return emit(op::SumRows{}, {x}, {wide(x.dtype()), {x.columns()}});
}

}  // namespace whelp
