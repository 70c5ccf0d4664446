#include "graph/rules/rules.h"

namespace whelp {

Loss cross_entropy(Value logits, Value targets, int64_t classes, float soft_cap) {
  require(is_float_matrix(logits) && classes > 0 && classes <= logits.columns() &&
              targets.type() == TensorType{DType::i32, {logits.rows()}},
          op::CrossEntropy::kTraits, "a logit for each class and an i32 target for each row", {logits, targets});
  Graph& graph = logits.graph();
  const DType dtype = full_precision(logits.dtype());
  const Loss loss{graph.declare({dtype, {1}}), graph.declare({dtype, {logits.rows()}})};
  graph.append(op::CrossEntropy{classes, soft_cap}, {logits, targets}, {loss.total, loss.per_token});
  return loss;
}

void gradient_rule(const op::CrossEntropy& loss, Backward& node) {
  using enum op::CrossEntropy::Input;
  const Value logits = node.input(kLogits);
  node.give(kLogits, emit(op::CrossEntropyGrad{loss}, {logits, node.input(kTargets), node.dy()}, logits.type()));
}

}  // namespace whelp
