#include "graph/rules/rules.h"

namespace whelp {
namespace {

Value normalize(const op::LayerNorm& norm, Value x, Value weight, Value bias) {
  const TensorType row{full_precision(x.dtype()), {x.columns()}};
  require(is_float_matrix(x) && absent_or(weight, row) && absent_or(bias, row), op::LayerNorm::kTraits,
          "a float matrix, and f32 vectors as long as its rows", {x, weight, bias});
  Graph& graph = x.graph();
  const Value y = graph.declare(x.type());
  graph.append(norm, {x, weight, bias}, {y, graph.declare({row.dtype, {x.rows(), 2}})});
  return y;
}

}  // namespace

Value layer_norm(Value x, Value weight, Value bias, float epsilon) { return normalize({epsilon}, x, weight, bias); }

Value rms_norm(Value x, Value weight, float epsilon) { return normalize({epsilon, false}, x, weight, {}); }

void gradient_rule(const op::LayerNorm& norm, Backward& node) {
  using enum op::LayerNorm::Input;
  Graph& graph = node.dy().graph();
  const Value dx = graph.declare(node.dy().type());
  const Value dweight = node.declare_if_wanted(kWeight);
  const Value dbias = node.declare_if_wanted(kBias);
  graph.append(op::LayerNormGrad{norm.centered},
               {node.dy(), node.input(kX), node.input(kWeight), node.output(op::LayerNorm::kStatistics)},
               {dx, dweight, dbias});
  node.give(kX, dx);
  node.give(kWeight, dweight);
  node.give(kBias, dbias);
}

}  // namespace whelp
