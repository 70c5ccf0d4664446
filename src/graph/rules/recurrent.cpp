#include "graph/rules/rules.h"

namespace whelp {
namespace {

void require_sequences(const op::Traits& operation, Value x, Value positions, int64_t length) {
  require(length > 0 && x.rows() % length == 0, operation, "a whole number of sequences", {x});
  require(absent_or(positions, {DType::i32, {x.rows()}}), operation, "an i32 position for each token", {x, positions});
}

void require_slots(const op::Traits& operation, const StateSlots& cache, Value positions, int64_t length, DType dtype,
                   int64_t width) {
  require(positions && cache.slots && cache.slots.type() == TensorType{DType::i32, {positions.columns() / length, 2}},
          operation, "positions, and two i32 slots for each sequence", {positions, cache.slots});
  require(is_variable(cache.pool) && cache.pool.type() == TensorType{dtype, {cache.pool.rows(), width}}, operation,
          "a variable with a state in each row as its pool", {cache.pool});
}

}  // namespace

Value convolution(const op::Convolution& convolution, Value x, Value weight, Value bias, Value positions,
                  const StateSlots& cache) {
  using Op = op::Convolution;
  const DType wide = full_precision(x.dtype());
  const int taps = convolution.taps;
  require(taps >= 2 && taps <= Op::kMaxTaps, Op::kTraits, "2 to 4 taps", {weight});
  require(is_float_matrix(x) && weight.dtype() == wide && weight.rows() == x.columns() && weight.columns() == taps &&
              absent_or(bias, {wide, {x.columns()}}),
          Op::kTraits, "a float matrix, and for each of its columns f32 taps and perhaps a bias", {x, weight, bias});
  require_sequences(Op::kTraits, x, positions, convolution.length);
  if (!cache.pool) return emit(convolution, {x, weight, bias, positions}, x.type());

  require_slots(op::CachedConvolution::kTraits, cache, positions, convolution.length, x.dtype(),
                (taps - 1) * x.columns());
  return emit(op::CachedConvolution{convolution}, {x, weight, bias, positions, cache.slots, cache.pool}, x.type());
}

void gradient_rule(const op::Convolution& convolution, Backward& node) {
  using enum op::Convolution::Input;
  Graph& graph = node.dy().graph();
  const Value dx = graph.declare(node.dy().type());
  const Value dweight = node.declare_if_wanted(kWeight);
  const Value dbias = node.declare_if_wanted(kBias);
  graph.append(op::ConvolutionGrad{convolution},
               {node.input(kX), node.input(kWeight), node.input(kBias), node.input(kPositions), node.dy()},
               {dx, dweight, dbias});
  node.give(kX, dx);
  node.give(kWeight, dweight);
  node.give(kBias, dbias);
}

Value delta_rule(const op::DeltaRule& rule, Value qkv, Value log_decay, Value beta, Value positions,
                 const StateSlots& cache) {
  using Op = op::DeltaRule;
  require(rule.key_heads > 0 && rule.value_heads > 0 && rule.value_heads <= kMaxHeads &&
              rule.value_heads % rule.key_heads == 0,
          Op::kTraits, "value heads that divide evenly among the key heads", {qkv});
  require(std::min(rule.key_size, rule.value_size) > 0 && std::max(rule.key_size, rule.value_size) <= Op::kMaxHeadSize,
          Op::kTraits, "heads of 1 to 128", {qkv});
  const TensorType per_head{full_precision(qkv.dtype()), {qkv.rows(), rule.value_heads}};
  require(is_float_matrix(qkv) && qkv.columns() == rule.qkv_width() && log_decay.type() == per_head &&
              beta.type() == per_head,
          Op::kTraits, "a float matrix of queries, keys and values, and an f32 decay and beta for each value head",
          {qkv, log_decay, beta});
  require_sequences(Op::kTraits, qkv, positions, rule.length);
  const TensorType y{qkv.dtype(), {qkv.rows(), rule.value_width()}};
  if (!cache.pool) return emit(rule, {qkv, log_decay, beta, positions}, y);

  require_slots(op::CachedDeltaRule::kTraits, cache, positions, rule.length, per_head.dtype, rule.state_width());
  return emit(op::CachedDeltaRule{rule}, {qkv, log_decay, beta, positions, cache.slots, cache.pool}, y);
}

void gradient_rule(const op::DeltaRule& rule, Backward& node) {
  using enum op::DeltaRule::Input;
  Graph& graph = node.dy().graph();
  const Value dqkv = graph.declare(node.input(kQkv).type());
  const Value dlog_decay = graph.declare(node.input(kLogDecay).type());
  const Value dbeta = graph.declare(node.input(kBeta).type());
  graph.append(op::DeltaRuleGrad{rule},
               {node.input(kQkv), node.input(kLogDecay), node.input(kBeta), node.input(kPositions), node.dy()},
               {dqkv, dlog_decay, dbeta});
  node.give(kQkv, dqkv);
  node.give(kLogDecay, dlog_decay);
  node.give(kBeta, dbeta);
}

Value gated_norm(Value x, Value gate, Value weight, float epsilon) {
  const int64_t size = weight.columns();
  require(is_float_matrix(x) && gate.type() == x.type() && op::GatedNorm::takes(size) && x.columns() % size == 0 &&
              weight.type() == TensorType{full_precision(x.dtype()), {size}},
          op::GatedNorm::kTraits, "two float matrices of heads, and an f32 weight of 8, 16, … or 128",
          {x, gate, weight});
  return emit(op::GatedNorm{epsilon}, {x, gate, weight}, x.type());
}

void gradient_rule(const op::GatedNorm& norm, Backward& node) {
  using enum op::GatedNorm::Input;
  Graph& graph = node.dy().graph();
  const Value dx = graph.declare(node.dy().type());
  const Value dgate = graph.declare(node.dy().type());
  const Value dweight = node.declare_if_wanted(kWeight);
  graph.append(op::GatedNormGrad{norm}, {node.input(kX), node.input(kGate), node.input(kWeight), node.dy()},
               {dx, dgate, dweight});
  node.give(kX, dx);
  node.give(kGate, dgate);
  node.give(kWeight, dweight);
}

}  // namespace whelp
