#include "graph/rules/rules.h"

namespace whelp {

Value embedding(Value table, Value ids) {
  require(is_float_matrix(table) && ids.type() == TensorType{DType::i32, {ids.columns()}}, op::Embedding::kTraits,
          "a float matrix and a vector of i32", {table, ids});
  return emit(op::Embedding{}, {table, ids}, {table.dtype(), {ids.columns(), table.columns()}});
}

void gradient_rule(const op::Embedding&, Backward& node) {
  node.give(0, emit(op::EmbeddingGrad{}, {node.dy(), node.input(1)}, node.gradient_type(0)));
}

}  // namespace whelp
