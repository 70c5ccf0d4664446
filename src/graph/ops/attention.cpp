#include "graph/ops/rules.h"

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

Value cached_attention(Value qkv, Value positions, Value slots, Value cache, int heads, int group) {
  constexpr op::Traits kTraits = op::CachedAttention::kTraits;
  const TensorType mixed = mixed_type(kTraits, qkv, heads, group);
  require(positions.type() == TensorType{DType::i32, {qkv.rows()}} &&
              slots.type() == TensorType{DType::i32, {slots.columns()}} && qkv.rows() % slots.columns() == 0,
          kTraits, "an i32 position for each token and an i32 slot for each sequence", {qkv, positions, slots});
  require(is_variable(cache) && cache.type().shape.size() == 3 && cache.dtype() == qkv.dtype() &&
              cache.columns() == 2 * mixed.columns() / group,
          kTraits, "a variable [slots, capacity, 2 * key width] as its cache", {qkv, cache});
  return emit(op::CachedAttention{heads, group}, {qkv, positions, slots, cache}, mixed);
}

}  // namespace whelp
