#pragma once

#include <span>

#include "graph/graph.h"

// The functions that build a graph. Each checks its arguments' types and appends one operation of graph/ops.h.

namespace whelp {

Value operator+(Value a, Value b);
Value gelu(Value x);
/// The identity, unless the graph has dropout enabled and the rate is positive.
Value dropout(Value x, float rate);
Value sum_rows(Value x);

struct MatmulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  Value bias;
  /// Keeps the result in the type of its sums.
  bool wide_result = false;
};
Value matmul(Value a, Value b, const MatmulOptions& options = {});

Value embedding(Value table, Value ids);

Value layer_norm(Value x, Value weight, Value bias, float epsilon = 1e-5F);

struct AttentionOptions {
  int heads = 1;
  int64_t length = 1;
  float dropout = 0;
  /// Give them only where a sequence may hold several documents: without them attention can be faster.
  Value positions;
};
Value attention(Value qkv, const AttentionOptions& options);
Value cached_attention(Value qkv, Value positions, Value slots, Value cache, int heads);

struct Loss {
  Value total;
  /// It carries no gradient.
  Value per_token;
};
Loss cross_entropy(Value logits, Value targets, int64_t classes);

/// Gives a ClipVerdict.
Value gradient_clip(std::span<const Value> gradients, float max_norm);

struct AdamWTensor {
  Value weight, gradient, m, v, copy;
};
void adamw(const op::AdamW& attributes, Value verdict, Value rate, Value count, std::span<const AdamWTensor> tensors);

/// Marks a value, such as a block's output, that recomputation keeps.
Value landmark(Value x);

}  // namespace whelp
