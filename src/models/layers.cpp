#include "models/layers.h"

#include "core/arithmetic.h"

namespace whelp {
namespace {

Value padded_table(const Scope& scope, const Parameter& table) {
  const int64_t entries = table.shape[0];
  return scope.graph().parameter(
      table, {scope.pass().precision, {round_up(entries, entries > 1024 ? 128 : 16), table.shape[1]}});
}

}  // namespace

Value linear(const Scope& scope, Value x, int64_t outputs, float deviation) {
  const Value weight = (scope / "weight")
                           .parameter({.shape = {x.columns(), outputs},
                                       .init = {.deviation = deviation},
                                       .hidden = HiddenLayout::inputs_by_outputs});
  return matmul(x, weight, {.bias = (scope / "bias").parameter({.shape = {outputs}})});
}

Value layer_norm(const Scope& scope, Value x, float epsilon) {
  // Near 1, bf16 moves in steps of 0.4%, so these stay wide.
  const TensorType type{wide(x.dtype()), {x.columns()}};
  const Value weight = scope.graph().parameter({(scope / "weight").name(), type.shape, {.mean = 1}}, type);
  const Value bias = scope.graph().parameter({(scope / "bias").name(), type.shape, {}}, type);
  return layer_norm(x, weight, bias, epsilon);
}

Value embedding_table(const Scope& scope, int64_t entries, int64_t width, float deviation) {
  return padded_table(scope, {(scope / "weight").name(), {entries, width}, {.deviation = deviation}});
}

Value transposed_table(const Scope& scope, int64_t entries, int64_t width, float deviation) {
  return padded_table(scope, {.name = scope.name(),
                              .shape = {entries, width},
                              .init = {.deviation = deviation},
                              .transposed_as = {width, entries}});
}

Value output_head(const Scope& scope, Value x, Value table) {
  const Value predicted = scope.pass().predicted;
  return matmul(predicted ? embedding(x, predicted) : x, table, {.transpose_b = true});
}

Value causal_attention(const Scope& scope, Value qkv, const CausalAttentionOptions& options) {
  const Pass& pass = scope.pass();
  if (!pass.cache) {
    return attention(qkv, {options.heads, pass.length, options.dropout, pass.packed ? pass.positions : Value{}});
  }
  const TensorType type{qkv.dtype(), {pass.cache->slot_count, pass.cache->capacity, qkv.columns() / 3 * 2}};
  const Value cache = scope.graph().variable({Role::cache, scope.name()}, type);
  return cached_attention(qkv, pass.positions, pass.cache->slots, cache, options.heads);
}

}  // namespace whelp
