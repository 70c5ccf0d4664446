#include "graph/rules/rules.h"

namespace whelp {
namespace {

TensorType mixed_type(const op::Traits& operation, Value qkv, int heads, int group) {
  require(is_float_matrix(qkv) && heads > 0 && heads <= kMaxHeads && group > 0 && heads % group == 0 &&
              qkv.columns() % (heads + 2 * heads / group) == 0,
          operation, "a float matrix of queries, keys and values that divide evenly among the heads", {qkv});
  return {qkv.dtype(), {qkv.rows(), qkv.columns() / (heads + 2 * heads / group) * heads}};
}

}  // namespace

Value attention(Value qkv, const AttentionOptions& options) {
  constexpr op::Traits kTraits = op::Attention::kTraits;
  const TensorType mixed = mixed_type(kTraits, qkv, options.heads, options.group);
  require(options.length > 0 && qkv.rows() % options.length == 0, kTraits, "a whole number of sequences", {qkv});
  require(options.window > 0, kTraits, "a window of one token or more", {qkv});
  require(absent_or(options.positions, {DType::i32, {qkv.rows()}}), kTraits, "an i32 position for each token",
          {qkv, options.positions});

  Graph& graph = qkv.graph();
  const DropoutSite site = next_dropout_site(graph, options.dropout);
  const Value y = graph.declare(mixed);
  const Value log_sums =
      graph.declare({full_precision(qkv.dtype()), {qkv.rows() / options.length, options.heads, options.length}});
  graph.append(op::Attention{options.heads, options.length, site, options.group, options.window},
               {qkv, options.positions, site.active() ? graph[graph.dropout_key] : Value{}}, {y, log_sums});
  return y;
}

void gradient_rule(const op::Attention& attention, Backward& node) {
  using Op = op::Attention;
  const Value qkv = node.input(Op::kQkv);
  node.give(Op::kQkv, emit(op::AttentionGrad{attention},
                           {qkv, node.input(Op::kPositions), node.input(Op::kKey), node.output(Op::kY),
                            node.output(Op::kLogSums), node.dy()},
                           qkv.type()));
}

Value cached_attention(const op::CachedAttention& attention, Value qkv, Value positions, Value tables, Value pool) {
  using Op = op::CachedAttention;
  const TensorType mixed = mixed_type(Op::kTraits, qkv, attention.heads, attention.group);
  require(attention.window > 0, Op::kTraits, "a window of one token or more", {qkv});
  require(
      positions.type() == TensorType{DType::i32, {qkv.rows()}} &&
          tables.type() == TensorType{DType::i32, {tables.rows(), tables.columns()}} && qkv.rows() % tables.rows() == 0,
      Op::kTraits, "an i32 position for each token and an i32 block table for each sequence", {qkv, positions, tables});
  require(is_variable(pool) && pool.rows() % Op::kBlockTokens == 0 &&
              pool.type() == TensorType{qkv.dtype(), {pool.rows(), 2 * mixed.columns() / attention.group}},
          Op::kTraits, "a variable with whole blocks of keys and values as its pool", {qkv, pool});
  return emit(attention, {qkv, positions, tables, pool}, mixed);
}

}  // namespace whelp
