#include "nn/neuron_layers.h"

#include <algorithm>
#include <map>

#include "core/arithmetic.h"
#include "core/error.h"
#include "graph/functions.h"

namespace whelp {
namespace {

constexpr int64_t kStateBlock = 32;

bool is_sparse(const Scope& scope) { return scope.pass().recurrence && scope.pass().recurrence->sparse; }

/// A layer's variables, without the recent tokens. Graphs with as many sequences, the same form and the same slot
/// share them.
RecurrentState state_of(const Scope& scope, Value keys, Value values) {
  const int64_t sequences = keys.rows() / scope.pass().length;
  const Shape shape{sequences * keys.columns(), values.columns()};
  const auto variable = [&](const char* part, const TensorType& type) {
    const std::string name = fmt::format("{}.{} of {} in slot {}", scope.name(), part, sequences, scope.pass().slot);
    return scope.graph().variable({Role::cache, name}, type);
  };
  const Pass::Recurrence& recurrence = *scope.pass().recurrence;
  if (!recurrence.packed) return {variable("state", {full_precision(keys.dtype()), shape})};

  RecurrentState state{variable("codes", {DType::i8, shape}),
                       variable("scales", {DType::f32, {ceil_div(shape[0] * shape[1], kStateBlock)}})};
  if (recurrence.sparse) {
    state.recent_keys = variable("recent_keys", {keys.dtype(), {sequences * kRecentTokens, keys.columns()}});
    state.recent_values = variable("recent_values", {keys.dtype(), {sequences * kRecentTokens, values.columns()}});
    state.recent_count = recurrence.recent_count;
  }
  return state;
}

Value load(const RecurrentState& variables, DType dtype) {
  return variables.scales ? unpack_state({variables.state, variables.scales}, kStateBlock, full_precision(dtype))
                          : variables.state;
}

void store(const RecurrentState& variables, Value state) {
  Graph& graph = state.graph();
  if (!variables.scales) return graph.store(variables.state, state);
  const Codes packed = pack_state(state, kStateBlock);
  graph.store(variables.state, packed.codes);
  graph.store(variables.scales, packed.scales);
}

/// Leaves zeros in a variable. Multiplying by 0 would keep a NaN, so every row looks up a table that nothing writes.
void clear(Value matrix) {
  Graph& graph = matrix.graph();
  const auto zeros = [&](const TensorType& type) {
    return graph.variable({Role::cache, "zeros " + format_as(type)}, type);
  };
  const Value table = zeros({matrix.dtype(), {1, matrix.columns()}});
  graph.store(matrix, embedding(table, zeros({DType::i32, {matrix.rows()}})));
}

Value attend(const Scope& scope, Value keys, Value values, int heads) {
  const Pass& pass = scope.pass();
  if (!pass.recurrence) {
    return linear_attention(keys, values, {heads, pass.length}, pass.packed ? pass.positions : Value{});
  }

  const RecurrentState variables = state_of(scope, keys, values);
  if (pass.recurrence->sparse) return recurrent_step(keys, values, variables, {heads, kStateBlock});
  const Value before = forget_state(load(variables, keys.dtype()), pass.positions, pass.length);
  const Value state = cast(before, keys.dtype());
  // A backward pass needs the old state, and cannot compute it again once the variables hold the new one.
  if (pass.training) checkpoint(state);
  const Value o = linear_attention(keys, values, {heads, pass.length}, {}, state);
  store(variables, before + key_value_sums(keys, values, {heads, pass.length}));
  return o;
}

}  // namespace

Value encoder_matrix(const Scope& scope, const NeuronSizes& sizes, float deviation, const Quantization& quantization) {
  return scope.parameter({.shape = {sizes.heads * sizes.neurons, sizes.width},
                          .init = {.deviation = deviation},
                          .hidden = HiddenLayout::outputs_by_inputs,
                          .transposed_as = {sizes.heads, sizes.width, sizes.neurons},
                          .quantization = quantization});
}

Value decoder_matrix(const Scope& scope, const NeuronSizes& sizes, float deviation, const Quantization& quantization) {
  return scope.parameter({.shape = {sizes.heads * sizes.neurons, sizes.width},
                          .init = {.deviation = deviation},
                          .hidden = HiddenLayout::inputs_by_outputs,
                          .quantization = quantization});
}

Value excite(const Scope& scope, Value x, Value encoder, int heads) {
  return is_sparse(scope) ? neuron_dots(x, encoder, heads) : matmul(x, encoder, {.transpose_b = true});
}

Value excite_fired(const Scope& scope, Value vectors, Value encoder, Value excitation) {
  const auto heads = static_cast<int>(vectors.rows() / excitation.rows());
  return is_sparse(scope) ? neuron_dots(vectors, encoder, heads, excitation) : head_matmul(vectors, encoder, {heads});
}

Value read_out(const Scope& scope, Value y, Value decoder) {
  return is_sparse(scope) ? neuron_sum(y, decoder) : matmul(y, decoder);
}

Value recall(const Scope& scope, Value excitation, Value x, int heads) {
  // Scores and their sums pass the 65,504 of f16 even in a fresh model.
  const DType dtype = x.dtype() == DType::f16 ? DType::f32 : x.dtype();
  const Pass& pass = scope.pass();
  const auto [keys, fired] = relu_rotate(cast(excitation, dtype), pass.positions, {heads}, pass.training);
  if (fired) scope.measure("fired", fired);
  if (pass.taps != nullptr) {
    pass.taps->push_back({.heads = heads, .excitation = excitation, .keys = keys, .scope = scope.name()});
  }
  return attend(scope, keys, cast(x, dtype), heads);
}

bool has_neuron_layers(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) { return node.op.is<op::ReluRotate>(); });
}

Graph folding_graph(const Graph& step) {
  using Op = op::RecurrentStep;
  Graph graph;
  std::map<ValueId, Value> variables;
  for (const auto& [name, id] : step.variables) {
    if (name.role == Role::cache) variables[id] = graph.variable(name, step.values[id].type);
  }
  for (const Node& node : step.nodes) {
    const auto* recurrent = node.op.as<Op>();
    if (recurrent == nullptr || node.inputs[Op::kScales] == kAbsent) continue;
    const auto input = [&](int which) { return variables.at(node.inputs[which]); };
    const RecurrentState state{input(Op::kState), input(Op::kScales)};
    const Value keys = input(Op::kRecentKeys);
    const Value values = input(Op::kRecentValues);
    const Value before = load(state, keys.dtype());
    store(state, before + key_value_sums(keys, values, {recurrent->heads, kRecentTokens}));
    // A row that no later token writes adds nothing to the next fold.
    clear(keys);
    clear(values);
  }
  return graph;
}

}  // namespace whelp
