#include <utility>

#include "graph/rules/rules.h"

namespace whelp {

Value rotary(Value queries, Value keys, Value values, Value positions, std::vector<double> frequencies) {
  const int64_t head_size = 2 * std::ssize(frequencies);
  require(is_float_matrix(queries) && keys.type() == TensorType{queries.dtype(), {queries.rows(), keys.columns()}} &&
              values.type() == keys.type() && head_size > 0 && queries.columns() % head_size == 0 &&
              keys.columns() % head_size == 0 && positions.type() == TensorType{DType::i32, {queries.rows()}},
          op::Rotary::kTraits, "whole heads of queries, keys and values, and an i32 position for each token",
          {queries, keys, values, positions});
  return emit(op::Rotary{std::move(frequencies)}, {queries, keys, values, positions},
              {queries.dtype(), {queries.rows(), queries.columns() + 2 * keys.columns()}});
}

void gradient_rule(const op::Rotary& rotary, Backward& node) {
  using enum op::Rotary::Input;
  Graph& graph = node.dy().graph();
  std::vector<Value> parts;
  for (const int part : {kQueries, kKeys, kValues}) parts.push_back(graph.declare(node.input(part).type()));
  graph.append(op::RotaryGrad{rotary}, {node.dy(), node.input(kPositions)}, parts);
  for (const int part : {kQueries, kKeys, kValues}) node.give(part, parts[part]);
}

}  // namespace whelp
