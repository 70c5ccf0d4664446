#include <algorithm>
#include <limits>

#include "core/error.h"
#include "graph/expert_functions.h"
#include "graph/rules/rules.h"

namespace whelp {
namespace {

using op::TokenSide;

/// As much of a Routing as the node has among its inputs.
Routing routing_of(const Backward& node) {
  using enum op::Routes::Input;
  return {.offsets = node.input(kOffsets), .choices = node.input(kChoices), .slots = node.input(kSlots)};
}

/// The matmul that leads from this one's result back to its input.
op::ExpertMatmul reversed(op::ExpertMatmul matmul) {
  if (matmul.tokens != TokenSide::none) {
    matmul.tokens = matmul.tokens == TokenSide::input ? TokenSide::output : TokenSide::input;
  }
  matmul.transposed = !matmul.transposed;
  return matmul;
}

Value matrices_gradient(const Routing& routing, const op::ExpertMatmul& matmul, Value x, Value dy) {
  const int64_t experts = routing.offsets.columns() - 1;
  return emit(op::ExpertMatricesGrad{matmul}, {routing.offsets, routing.choices, routing.slots, x, dy},
              {full_precision(x.dtype()), {experts * dy.columns(), x.columns()}});
}

}  // namespace

Routing route(Value logits, const op::Route& rule, bool with_picks) {
  require(is_float_matrix(logits), op::Route::kTraits, "a float matrix", {logits});
  const int64_t tokens = logits.rows();
  const int64_t experts = logits.columns();
  const int64_t top_k = rule.top_k;
  if (experts > op::Route::kMostExperts) {
    fail("a layer can have {} experts at most, not {}", op::Route::kMostExperts, experts);
  }
  if (const int64_t most = std::min<int64_t>(experts, op::Route::kMostChosen); top_k < 1 || top_k > most) {
    fail("a token can choose from 1 to {} of {} experts, not {}", most, experts, top_k);
  }
  require(tokens <= std::numeric_limits<int32_t>::max() / top_k, op::Route::kTraits, "fewer than 2^31 choices",
          {logits});

  Graph& graph = logits.graph();
  const DType full = full_precision(logits.dtype());
  const Routing result{.weights = graph.declare({full, {tokens, top_k}}),
                       .probabilities = graph.declare({full, {tokens, experts}}),
                       .picks = with_picks ? graph.declare({full, {tokens, experts}}) : Value{},
                       .chosen = graph.declare({DType::i32, {tokens, top_k}}),
                       .offsets = graph.declare({DType::i32, {experts + 1}}),
                       .choices = graph.declare({DType::i32, {tokens * top_k}}),
                       .slots = graph.declare({DType::i32, {tokens, top_k}})};
  graph.append(rule, {logits},
               {result.weights, result.probabilities, result.picks, result.chosen, result.offsets, result.choices,
                result.slots});
  return result;
}

void gradient_rule(const op::Route& rule, Backward& node) {
  using enum op::Route::Output;
  if (!node.dy(kWeights) && !node.dy(kProbabilities)) return;
  node.give(0, emit(op::RouteGrad{rule},
                    {node.output(kProbabilities), node.output(kChosen), node.dy(kWeights), node.dy(kProbabilities)},
                    node.gradient_type(0)));
}

Value expert_matmul(const Routing& routing, Value x, Value matrices, const op::ExpertMatmul& matmul, Value scales) {
  constexpr op::Traits kTraits = op::ExpertMatmul::kTraits;
  const int64_t experts = routing.offsets.columns() - 1;
  const auto rows_of = [&](TokenSide side) {
    return matmul.tokens == side ? routing.slots.rows() : routing.choices.columns();
  };
  require(is_float_matrix(x) && x.rows() == rows_of(TokenSide::input), kTraits,
          "a float matrix with a row for each token or slot", {x, routing.slots});

  const int64_t k = x.columns();
  const int64_t n = matmul.transposed ? matrices.columns() : matrices.rows() / experts;
  const DType kept = is_block_matrix(matrices) ? matrices.dtype() : x.dtype();
  const TensorType expected = scales              ? TensorType{DType::i8, {experts * n, packed_row_bytes(k, 8)}}
                              : matmul.transposed ? TensorType{x.dtype(), {experts * k, n}}
                                                  : TensorType{kept, {experts * n, k}};
  require(matrices.type() == expected, kTraits,
          "a matrix for each expert that fits x, of its type, of codes or of blocks", {x, matrices, routing.offsets});
  require(absent_or(scales, {DType::f32, {experts * n}}) && !(scales && matmul.transposed), kTraits,
          "a scale for each row of matrices that are not transposed", {matrices, scales});
  return emit(matmul, {routing.offsets, routing.choices, routing.slots, x, matrices, scales},
              {x.dtype(), {rows_of(TokenSide::output), n}});
}

void gradient_rule(const op::ExpertMatmul& matmul, Backward& node) {
  using enum op::ExpertMatmul::Input;
  if (!is_float(node.input(kMatrices).dtype())) {
    fail("{} has no gradient with codes or blocks", op::ExpertMatmul::kTraits.name);
  }
  const Routing routing = routing_of(node);
  const Value x = node.input(kX);
  if (node.wants(kMatrices)) {
    const Value sums = matmul.transposed ? matrices_gradient(routing, reversed(matmul), node.dy(), x)
                                         : matrices_gradient(routing, matmul, x, node.dy());
    node.give(kMatrices, cast(sums, node.gradient_type(kMatrices).dtype));
  }
  if (node.wants(kX)) node.give(kX, expert_matmul(routing, node.dy(), node.input(kMatrices), reversed(matmul)));
}

Value expert_swiglu(const Routing& routing, Value gate_up) {
  constexpr op::Traits kTraits = op::ExpertSwiGlu::kTraits;
  require(is_float_matrix(gate_up) && gate_up.rows() == routing.choices.columns() && gate_up.columns() % 2 == 0,
          kTraits, "a float matrix of two halves, with a row for each slot", {gate_up, routing.slots});
  require(routing.weights.type() == TensorType{full_precision(gate_up.dtype()), routing.slots.type().shape}, kTraits,
          "an f32 weight for each choice", {routing.weights, routing.slots});
  return emit(op::ExpertSwiGlu{}, {routing.offsets, routing.choices, routing.slots, gate_up, routing.weights},
              {gate_up.dtype(), {gate_up.rows(), gate_up.columns() / 2}});
}

void gradient_rule(const op::ExpertSwiGlu&, Backward& node) {
  using enum op::ExpertSwiGlu::Input;
  const Routing routing = routing_of(node);
  const Value gate_up = node.input(kGateUp);
  const Value weights = node.input(kWeights);
  Graph& graph = gate_up.graph();
  const Value dgate_up = graph.declare(gate_up.type());
  const Value dweights = graph.declare(weights.type());
  graph.append(op::ExpertSwiGluGrad{}, {routing.offsets, routing.choices, routing.slots, gate_up, weights, node.dy()},
               {dgate_up, dweights});
  node.give(kGateUp, dgate_up);
  node.give(kWeights, dweights);
}

}  // namespace whelp
