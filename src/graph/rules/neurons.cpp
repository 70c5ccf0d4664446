#include "core/arithmetic.h"
#include "graph/neuron_functions.h"
#include "graph/rules/rules.h"

namespace whelp {
namespace {

using Result = op::HeadMatmul::Result;

bool are_alike_matrices(Value a, Value b) { return is_float_matrix(a) && is_float_matrix(b) && a.dtype() == b.dtype(); }

bool is_per_token(Value positions, int64_t tokens) { return positions.type() == TensorType{DType::i32, {tokens}}; }

/// Checks keys and values, and gives the shape of their state.
Shape state_shape(const op::Traits& operation, Value keys, Value values, int heads, int64_t length) {
  require(are_alike_matrices(keys, values) && keys.dtype() != DType::f16 && keys.rows() == values.rows(), operation,
          "keys and values for the same tokens, in a type with the range of f32", {keys, values});
  require(heads > 0 && keys.columns() % heads == 0 && length > 0 && keys.rows() % length == 0, operation,
          "whole heads and whole sequences", {keys});
  return {keys.rows() / length * keys.columns(), values.columns()};
}

TensorType head_vectors(Value values, int heads) { return {values.dtype(), {values.rows() * heads, values.columns()}}; }

TensorType block_scales(Value values, int64_t block) {
  return {DType::f32, {ceil_div(values.type().elements(), block)}};
}

}  // namespace

Value head_matmul(Value a, Value b, const op::HeadMatmul& operation, bool upcast) {
  constexpr op::Traits kTraits = op::HeadMatmul::kTraits;
  const int heads = operation.heads;
  require(are_alike_matrices(a, b) && heads > 0, kTraits, "two matrices of one float type", {a, b});
  if (operation.result == Result::neurons) {
    require(a.rows() % heads == 0 && b.rows() % heads == 0 && a.columns() == b.columns(), kTraits,
            "head vectors and a neuron matrix", {a, b});
    return emit(operation, {a, b}, {a.dtype(), {a.rows() / heads, b.rows()}});
  }
  const bool to_vectors = operation.result == Result::vectors;
  require(a.columns() % heads == 0 && b.rows() == (to_vectors ? a.columns() : a.rows() * heads), kTraits,
          to_vectors ? "a neuron tensor and a neuron matrix" : "a neuron tensor and head vectors", {a, b});
  const DType dtype = upcast && !to_vectors ? full_precision(a.dtype()) : a.dtype();
  return emit(operation, {a, b}, {dtype, {to_vectors ? a.rows() * heads : a.columns(), b.columns()}});
}

void gradient_rule(const op::HeadMatmul& operation, Backward& node) {
  require(operation.result == Result::neurons, op::HeadMatmul::kTraits, "to give neurons, for a gradient", {node.dy()});
  if (node.wants(1)) {
    const bool widen = node.gradient_type(1).dtype != node.dy().dtype();
    node.give(1, head_matmul(node.dy(), node.input(0), {operation.heads, Result::matrix}, widen));
  }
  if (node.wants(0)) node.give(0, head_matmul(node.dy(), node.input(1), {operation.heads, Result::vectors}));
}

Rotated relu_rotate(Value u, Value positions, const op::ReluRotate& rotation, bool count_fired) {
  require(is_float_matrix(u) && rotation.heads > 0 && u.columns() % (int64_t{2} * rotation.heads) == 0 &&
              rotation.base >= 1 && is_per_token(positions, u.rows()),
          op::ReluRotate::kTraits, "an even number of neurons in each head, and an i32 position for each token",
          {u, positions});
  Graph& graph = u.graph();
  const Rotated result{graph.declare(u.type()),
                       count_fired ? graph.declare({full_precision(u.dtype()), {u.rows(), 1}}) : Value{}};
  graph.append(rotation, {u, positions}, {result.keys, result.fired});
  return result;
}

void gradient_rule(const op::ReluRotate& rotation, Backward& node) {
  node.give(0, emit(op::ReluRotateGrad{rotation}, {node.dy(), node.input(0), node.input(1)}, node.dy().type()));
}

Value relu_gate(Value u, Value v, float dropout) {
  require(is_float_matrix(u) && u.type() == v.type(), op::ReluGate::kTraits, "two float matrices of one type", {u, v});
  Graph& graph = u.graph();
  const DropoutSite site = next_dropout_site(graph, dropout);
  return emit(op::ReluGate{site}, {v, u, site.active() ? graph[graph.dropout_key] : Value{}}, u.type());
}

void gradient_rule(const op::ReluGate& gate, Backward& node) {
  using enum op::ReluGate::Input;
  Graph& graph = node.dy().graph();
  const Value du = graph.declare(node.dy().type());
  const Value dv = graph.declare(node.dy().type());
  graph.append(op::ReluGateGrad{gate.dropout.scale()}, {node.dy(), node.input(kU), node.output(0)}, {du, dv});
  node.give(kU, du);
  node.give(kV, dv);
}

Value linear_attention(Value keys, Value values, const op::LinearAttention& attention, Value positions, Value state) {
  constexpr op::Traits kTraits = op::LinearAttention::kTraits;
  const Shape shape = state_shape(kTraits, keys, values, attention.heads, attention.length);
  require((!positions || is_per_token(positions, keys.rows())) && absent_or(state, {keys.dtype(), shape}), kTraits,
          "an i32 position for each token, and a row of the state for each neuron of each sequence",
          {keys, positions, state});
  Graph& graph = keys.graph();
  const Value o = graph.declare(head_vectors(values, attention.heads));
  graph.append(attention, {keys, values, positions, state},
               {o, graph.declare({keys.dtype(), {o.rows(), attention.length}})});
  return o;
}

void gradient_rule(const op::LinearAttention& attention, Backward& node) {
  using Op = op::LinearAttention;
  require(!node.wants(Op::kState), Op::kTraits, "a state that takes no gradient", {node.input(Op::kState)});
  Graph& graph = node.dy().graph();
  const Value keys = node.input(Op::kKeys);
  const Value values = node.input(Op::kValues);
  const Value dkeys = graph.declare(keys.type());
  const Value dvalues = graph.declare(values.type());
  graph.append(op::LinearAttentionGrad{attention},
               {keys, values, node.input(Op::kPositions), node.input(Op::kState), node.output(Op::kScores), node.dy()},
               {dkeys, dvalues});
  node.give(Op::kKeys, dkeys);
  node.give(Op::kValues, dvalues);
}

Value key_value_sums(Value keys, Value values, const op::KeyValueSums& sums) {
  const Shape shape = state_shape(op::KeyValueSums::kTraits, keys, values, sums.heads, sums.length);
  return emit(sums, {keys, values}, {full_precision(keys.dtype()), shape});
}

Value forget_state(Value state, Value positions, int64_t length) {
  const int64_t tokens = positions.columns();
  require(is_float_matrix(state) && state.dtype() == full_precision(state.dtype()) && is_per_token(positions, tokens) &&
              length > 0 && tokens % length == 0 && state.rows() % (tokens / length) == 0,
          op::ForgetState::kTraits, "an f32 state, and i32 positions for its sequences", {state, positions});
  return emit(op::ForgetState{length}, {state, positions}, state.type());
}

Codes pack_state(Value values, int64_t block) {
  require(values.dtype() == full_precision(values.dtype()) && block > 0, op::PackState::kTraits,
          "f32 values, and blocks of 1 or more", {values});
  Graph& graph = values.graph();
  const Codes packed{graph.declare({DType::i8, values.type().shape}), graph.declare(block_scales(values, block))};
  graph.append(op::PackState{block}, {values}, {packed.codes, packed.scales});
  return packed;
}

Value unpack_state(const Codes& packed, int64_t block, DType dtype) {
  const auto& [codes, scales] = packed;
  require(codes.dtype() == DType::i8 && block > 0 && scales.type() == block_scales(codes, block) &&
              dtype == full_precision(dtype),
          op::UnpackState::kTraits, "i8 codes, and an f32 scale for each block", {codes, scales});
  return emit(op::UnpackState{block}, {codes, scales}, {dtype, codes.type().shape});
}

Value recurrent_step(Value keys, Value values, const RecurrentState& state, const op::RecurrentStep& step) {
  constexpr op::Traits kTraits = op::RecurrentStep::kTraits;
  const auto& [rho, scales, recent_keys, recent_values, recent_count] = state;
  const Shape shape = state_shape(kTraits, keys, values, step.heads, 1);
  require(is_variable(rho) && rho.type() == TensorType{scales ? DType::i8 : full_precision(keys.dtype()), shape},
          kTraits, "a variable with a row for each neuron of each sequence as its state", {keys, rho});
  if (scales) {
    const int64_t rows = recent_keys.rows();
    require(scales.type() == block_scales(rho, step.block) && rows % keys.rows() == 0 &&
                recent_keys.type() == TensorType{keys.dtype(), {rows, keys.columns()}} &&
                recent_values.type() == TensorType{keys.dtype(), {rows, values.columns()}} &&
                is_variable(recent_keys) && is_variable(recent_values) && is_per_token(recent_count, keys.rows()),
            kTraits, "a scale for each block, and variables for the recent tokens",
            {scales, recent_keys, recent_values, recent_count});
  }
  return emit(step, {keys, values, rho, scales, recent_keys, recent_values, recent_count},
              head_vectors(values, step.heads));
}

Value neuron_dots(Value x, Value matrix, int heads, Value where) {
  const TensorType result{x.dtype(), {where ? where.rows() : x.rows(), matrix.rows()}};
  require(are_alike_matrices(x, matrix) && x.columns() == matrix.columns() && heads > 0 && matrix.rows() % heads == 0 &&
              absent_or(where, result) && (x.rows() == result.rows() || x.rows() == result.rows() * heads),
          op::NeuronDots::kTraits, "a vector for each token or head, and a neuron matrix", {x, matrix, where});
  return emit(op::NeuronDots{heads}, {x, matrix, {}, {}, where}, result);
}

Value neuron_sum(Value y, Value matrix) {
  require(are_alike_matrices(y, matrix) && y.columns() == matrix.rows(), op::NeuronSum::kTraits,
          "a neuron tensor and a neuron matrix", {y, matrix});
  return emit(op::NeuronSum{}, {y, matrix, {}, {}}, {y.dtype(), {y.rows(), matrix.columns()}});
}

}  // namespace whelp
