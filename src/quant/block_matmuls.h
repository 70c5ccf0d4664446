#pragma once

#include "graph/graph.h"

namespace whelp {

/// What a graph with blocks is for.
enum class BlockUse : uint8_t {
  /// Each node that reads a hidden matrix gets a dequantized copy, which is gone again when that node has run. So
  /// stacks and every fusion of a matmul work as they do with floats. Only a table is too large for that.
  training,
  /// Matmuls read the blocks, and give what they would with the dequantized weights.
  scoring,
  /// Likewise, but a device may round their inputs too, and a matmul of a few rows becomes a Gemv.
  decoding,
};

/// Rewrites a graph, which may have its gradients, so that the variable of each parameter that is_kept_as_blocks holds
/// those. A stack with such a part is a stack no longer, since its parts may differ in type.
void use_blocks(Graph& graph, BlockUse use);

/// The variable that holds a frozen matrix in a narrower type, or as blocks.
VariableName kept_name(const Parameter& matrix);
/// Gives a variable such a name, and another type.
void keep_as(Graph& graph, ValueId variable, TensorType type);

}  // namespace whelp
