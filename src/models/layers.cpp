#include "models/layers.h"

#include "core/arithmetic.h"

namespace whelp {
namespace {

Value padded_table(const Scope& scope, const Parameter& table) {
  const int64_t entries = table.shape[0];
  return scope.graph().parameter(
      table, {scope.pass().precision, {round_up(entries, entries > 1024 ? 128 : 16), table.shape[1]}});
}

/// Near 1, bf16 moves in steps of 0.4%, so a norm's vectors stay wide.
Value norm_vector(const Scope& scope, Value x, float initial) {
  const TensorType type{wide(x.dtype()), {x.columns()}};
  return scope.graph().parameter({scope.name(), type.shape, {.mean = initial}}, type);
}

}  // namespace

Value linear(const Scope& scope, Value x, int64_t outputs, float deviation, LinearForm form) {
  const bool flipped = form.layout == HiddenLayout::outputs_by_inputs;
  const Shape shape = flipped ? Shape{outputs, x.columns()} : Shape{x.columns(), outputs};
  const Value weight =
      (scope / "weight").parameter({.shape = shape, .init = {.deviation = deviation}, .hidden = form.layout});
  return matmul(
      x, weight,
      {.transpose_b = flipped, .bias = form.bias ? (scope / "bias").parameter({.shape = {outputs}}) : Value{}});
}

Value layer_norm(const Scope& scope, Value x, float epsilon) {
  const Value weight = norm_vector(scope / "weight", x, 1);
  return layer_norm(x, weight, norm_vector(scope / "bias", x, 0), epsilon);
}

Value rms_norm(const Scope& scope, Value x, float epsilon, int parts) {
  const Value rows = reshape(x, {x.rows() * parts, x.columns() / parts});
  return reshape(rms_norm(rows, norm_vector(scope / "weight", rows, 1), epsilon), x.type().shape);
}

Value learned_vector(const Scope& scope, int64_t width, Parameter::Init init) {
  Graph& graph = scope.graph();
  const Pass& pass = scope.pass();
  const TensorType type{wide(pass.precision), {width}};
  const Value vector = graph.parameter({(scope / "weight").name(), type.shape, init}, type);
  // Every token looks up row 0 of a table of one row: a variable starts as zeros, and nothing writes this one.
  const Value zeros =
      graph.variable({Role::cache, "zeros of " + std::to_string(pass.positions.columns())}, pass.positions.type());
  return cast(embedding(reshape(vector, {1, width}), zeros), pass.precision);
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
  return matmul(predicted ? embedding(x, predicted) : x, table,
                {.transpose_b = true, .wide_result = scope.pass().wide_logits});
}

Value causal_attention(const Scope& scope, Value qkv, const CausalAttentionOptions& options) {
  const Pass& pass = scope.pass();
  if (pass.taps != nullptr) pass.taps->push_back({options.heads, options.group, qkv});
  if (!pass.cache) {
    return attention(
        qkv, {options.heads, pass.length, options.dropout, pass.packed ? pass.positions : Value{}, options.group});
  }
  const TensorType type{qkv.dtype(),
                        {pass.cache->slot_count, pass.cache->capacity, qkv.columns() / (options.group + 2) * 2}};
  // Caches of several sizes may share a runtime.
  const Value cache =
      scope.graph().variable({Role::cache, (scope / std::to_string(pass.cache->capacity)).name()}, type);
  return cached_attention(qkv, pass.positions, pass.cache->slots, cache, options.heads, options.group);
}

}  // namespace whelp
