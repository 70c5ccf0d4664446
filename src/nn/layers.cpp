#include "nn/layers.h"

#include <algorithm>
#include <array>

#include "core/arithmetic.h"
#include "graph/memory_planner.h"
#include "nn/cache.h"
#include "nn/parameters.h"

namespace whelp {
namespace {

/// Near 1, bf16 moves in steps of 0.4%, so a norm's vectors stay wide.
Value norm_vector(const Scope& scope, int64_t width, float initial) {
  const TensorType type{full_precision(scope.pass().precision), {width}};
  return scope.graph().parameter({scope.name(), type.shape, {.mean = initial}}, type);
}

struct Linear {
  Linear(const Scope& scope, int64_t inputs, int64_t outputs, float deviation, LinearForm form)
      : is_flipped(form.layout == HiddenLayout::outputs_by_inputs),
        weight((scope / "weight")
                   .parameter({.shape = is_flipped ? Shape{outputs, inputs} : Shape{inputs, outputs},
                               .init = {.deviation = deviation},
                               .hidden = form.layout})),
        bias(form.bias ? (scope / "bias").parameter({.shape = {outputs}}) : Value{}) {}

  Value operator()(Value x) const { return matmul(x, weight, {.transpose_b = is_flipped, .bias = bias}); }

  bool is_flipped;
  Value weight, bias;
};

/// The results of flipped layers side by side, from one matmul. It is absent if the pass or the sizes allow none.
Value stacked_linear(const Pass& pass, Value x, std::span<const Linear> layers) {
  std::vector<Value> weights;
  std::vector<Value> biases;
  for (const Linear& layer : layers) {
    weights.push_back(layer.weight);
    if (layer.bias) biases.push_back(layer.bias);
  }
  // A frozen matrix may be kept in a byte an element.
  const auto stays_aligned = [](Value weight) { return weight.type().elements() % kTensorAlignment == 0; };
  if (!pass.stacked || !std::ranges::all_of(weights, stays_aligned) || !can_stack(biases)) return {};
  Graph& graph = x.graph();
  const Value weight = graph.stack(weights);
  return matmul(x, weight, {.transpose_b = true, .bias = biases.empty() ? Value{} : graph.stack(biases)});
}

}  // namespace

Value linear(const Scope& scope, Value x, int64_t outputs, float deviation, LinearForm form) {
  return Linear(scope, x.columns(), outputs, deviation, form)(x);
}

Value rotary_qkv(const Scope& scope, Value x, const RotaryHeads& heads, float deviation, bool bias) {
  const int64_t head_size = 2 * std::ssize(heads.frequencies);
  const auto layer = [&](std::string_view name, int count) {
    return Linear(scope / name, x.columns(), count * head_size, deviation, {bias, HiddenLayout::outputs_by_inputs});
  };
  const std::array layers{layer("q_proj", heads.heads), layer("k_proj", heads.key_heads),
                          layer("v_proj", heads.key_heads)};
  const Value positions = scope.pass().positions;
  if (const Value qkv = stacked_linear(scope.pass(), x, layers)) {
    const auto norm_weight = [&](std::string_view name) {
      return heads.norm_epsilon ? norm_vector(scope / name / "weight", head_size, 1) : Value{};
    };
    const Value query_weight = norm_weight("q_norm");
    return qk_rotary({heads.frequencies, heads.heads, heads.key_heads, heads.norm_epsilon.value_or(0)}, qkv, positions,
                     query_weight, norm_weight("k_norm"));
  }
  Value queries = layers[0](x);
  Value keys = layers[1](x);
  const Value values = layers[2](x);
  if (heads.norm_epsilon) {
    queries = rms_norm(scope / "q_norm", queries, *heads.norm_epsilon, heads.heads);
    keys = rms_norm(scope / "k_norm", keys, *heads.norm_epsilon, heads.key_heads);
  }
  return rotary(queries, keys, values, positions, heads.frequencies);
}

Value swiglu(const Scope& scope, Value x, int64_t outputs, float deviation, bool bias) {
  const auto layer = [&](std::string_view name) {
    return Linear(scope / name, x.columns(), outputs, deviation, {bias, HiddenLayout::outputs_by_inputs});
  };
  const std::array layers{layer("gate_proj"), layer("up_proj")};
  if (const Value gate_up = stacked_linear(scope.pass(), x, layers)) return swiglu(gate_up);
  const Value gate = layers[0](x);
  return silu_gate(gate, layers[1](x));
}

Value layer_norm(const Scope& scope, Value x, float epsilon) {
  const Value weight = norm_vector(scope / "weight", x.columns(), 1);
  return layer_norm(x, weight, norm_vector(scope / "bias", x.columns(), 0), epsilon);
}

Value rms_norm(const Scope& scope, Value x, float epsilon, int parts) {
  const Value rows = reshape(x, {x.rows() * parts, x.columns() / parts});
  return reshape(rms_norm(rows, norm_vector(scope / "weight", rows.columns(), 1), epsilon), x.type().shape);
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
                {.transpose_b = true, .upcast = scope.pass().upcast_logits});
}

Value causal_attention(const Scope& scope, Value qkv, const CausalAttentionOptions& options) {
  const Pass& pass = scope.pass();
  if (pass.taps != nullptr) pass.taps->push_back({options.heads, options.group, qkv});
  return self_attention(scope, qkv, {options.heads, options.dropout, options.group});
}

}  // namespace whelp
