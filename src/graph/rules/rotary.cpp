#include "graph/rules/rules.h"

namespace whelp {
namespace {

bool is_valid(const op::Rotary& rope) {
  return rope.head_size > 0 && rope.head_size % 2 == 0 && 2 * std::ssize(rope.frequencies) <= rope.head_size &&
         rope.original_context > 0 &&
         (rope.long_frequencies.empty() || rope.long_frequencies.size() == rope.frequencies.size());
}

}  // namespace

Value rotary(const op::Rotary& rope, Value queries, Value keys, Value values, Value positions, Value lengths) {
  require(is_float_matrix(queries) && keys.type() == TensorType{queries.dtype(), {queries.rows(), keys.columns()}} &&
              values.type() == keys.type() && is_valid(rope) && queries.columns() % rope.head_size == 0 &&
              keys.columns() % rope.head_size == 0 && positions.type() == TensorType{DType::i32, {queries.rows()}} &&
              absent_or(lengths, positions.type()),
          op::Rotary::kTraits, "whole heads of queries, keys and values, and an i32 position for each token",
          {queries, keys, values, positions});
  return emit(rope, {queries, keys, values, positions, lengths},
              {queries.dtype(), {queries.rows(), queries.columns() + 2 * keys.columns()}});
}

void gradient_rule(const op::Rotary& rotary, Backward& node) {
  using enum op::Rotary::Input;
  Graph& graph = node.dy().graph();
  std::vector<Value> parts;
  for (const int part : {kQueries, kKeys, kValues}) parts.push_back(graph.declare(node.input(part).type()));
  graph.append(op::RotaryGrad{rotary}, {node.dy(), node.input(kPositions), node.input(kLengths)}, parts);
  for (const int part : {kQueries, kKeys, kValues}) node.give(part, parts[part]);
}

Value qk_rotary(const op::QkRotary& rotary, Value qkv, Value positions, Value query_weight, Value key_weight,
                Value lengths) {
  constexpr op::Traits kTraits = op::QkRotary::kTraits;
  const int64_t head_size = rotary.rope.head_size;
  require(is_float_matrix(qkv) && is_valid(rotary.rope) && head_size <= op::Attention::kMaxHeadSize &&
              qkv.columns() == (rotary.heads + 2 * rotary.kv_heads) * head_size &&
              positions.type() == TensorType{DType::i32, {qkv.rows()}} && absent_or(lengths, positions.type()),
          kTraits, "whole heads of queries, keys and values, and an i32 position for each token", {qkv, positions});
  const TensorType weight{full_precision(qkv.dtype()), {head_size}};
  require(!query_weight == !key_weight && absent_or(query_weight, weight) && absent_or(key_weight, weight), kTraits,
          "two f32 weights as long as a head, or none", {qkv, query_weight, key_weight});
  return emit(rotary, {qkv, positions, query_weight, key_weight, lengths}, qkv.type());
}

void gradient_rule(const op::QkRotary& rotary, Backward& node) {
  using enum op::QkRotary::Input;
  Graph& graph = node.dy().graph();
  const Value dqkv = graph.declare(node.dy().type());
  const Value dquery_weight = node.declare_if_wanted(kQueryWeight);
  const Value dkey_weight = node.declare_if_wanted(kKeyWeight);
  graph.append(op::QkRotaryGrad{rotary},
               {node.dy(), node.input(kPositions), node.input(kQueryWeight), node.input(kKeyWeight),
                node.input(kLengths), node.input(kQueryWeight) ? node.input(kQkv) : Value{}},
               {dqkv, dquery_weight, dkey_weight});
  node.give(kQkv, dqkv);
  node.give(kQueryWeight, dquery_weight);
  node.give(kKeyWeight, dkey_weight);
}

}  // namespace whelp
