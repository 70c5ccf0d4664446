#include "graph/rules/rules.h"

namespace whelp {

Value swiglu(Value gate_up, op::SwiGlu glu) {
  require(is_float_matrix(gate_up) && gate_up.columns() % 2 == 0, op::SwiGlu::kTraits, "a float matrix of two halves",
          {gate_up});
  return emit(glu, {gate_up}, {gate_up.dtype(), {gate_up.rows(), gate_up.columns() / 2}});
}

void gradient_rule(const op::SwiGlu& glu, Backward& node) {
  node.give(0, emit(op::SwiGluGrad{glu}, {node.dy(), node.input(0)}, node.input(0).type()));
}

Value lora_up(const op::LoraUp& up, Value low_rank, Value b, int64_t columns) {
  int64_t rows_of_b = 0;
  int64_t end = 0;
  bool is_in_order = true;
  for (const auto& [first_column, band_columns] : up.bands) {
    is_in_order = is_in_order && first_column >= end && band_columns > 0;
    end = first_column + band_columns;
    rows_of_b += band_columns;
  }
  require(is_float_matrix(low_rank) && is_float_matrix(b) && low_rank.dtype() == b.dtype() && is_in_order &&
              end <= columns && b.rows() == rows_of_b && low_rank.columns() == std::ssize(up.bands) * b.columns(),
          op::LoraUp::kTraits, "bands in order, with a part of each matrix for each band", {low_rank, b});
  return emit(up, {low_rank, b}, {low_rank.dtype(), {low_rank.rows(), columns}});
}

void gradient_rule(const op::LoraUp& up, Backward& node) {
  using enum op::LoraUp::Input;
  Graph& graph = node.dy().graph();
  const Value dlow_rank = graph.declare(node.input(kLowRank).type());
  const Value db = graph.declare({full_precision(dlow_rank.dtype()), node.input(kB).type().shape});
  graph.append(op::LoraUpGrad{up}, {node.input(kLowRank), node.input(kB), node.dy()}, {dlow_rank, db});
  node.give(kLowRank, dlow_rank);
  node.give(kB, db);
}

}  // namespace whelp
