#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "graph/rules/rules.h"

namespace whelp {

Value zeros(Graph& graph, const TensorType& type) {
  const Value result = graph.declare(type);
  graph.append(op::Zeros{}, {}, {result});
  return result;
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
  for (const int side : {0, 1}) {
    if (node.wants(side)) node.give(side, cast(node.dy(), node.gradient_type(side).dtype));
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
  return emit(op::SumRows{}, {x}, {full_precision(x.dtype()), {x.columns()}});
}

}  // namespace whelp
