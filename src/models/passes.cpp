#include "models/passes.h"

#include "core/error.h"

namespace whelp {
namespace {

Value per_token_input(Graph& graph, const char* name, const PassShape& shape) {
  return graph.input(name, {DType::i32, {shape.sequences * shape.length}});
}

Pass begin_pass(Graph& graph, const Architecture& model, const PassShape& shape) {
  if (shape.length > model.context()) {
    refuse("a context of {} tokens is more than the model's {}", shape.length, model.context());
  }
  Pass pass{shape.precision, shape.length, per_token_input(graph, port::kPositions, shape), shape.packed};
  if (shape.state != StateForm::none) {
    if (!model.is_recurrent()) refuse("only a recurrent model, such as BDH, has a state to carry");
    pass.recurrence = {.packed = shape.state == StateForm::int8};
  }
  return pass;
}

}  // namespace

Scored add_scoring(Graph& graph, const Architecture& model, const PassShape& shape, bool training) {
  Pass pass = begin_pass(graph, model, shape);
  pass.training = training;
  const Value logits = model.logits(Scope(pass), per_token_input(graph, port::kTokens, shape));
  const Loss loss = cross_entropy(logits, per_token_input(graph, port::kTargets, shape), model.vocabulary());
  graph.output(port::kLoss, loss.total);
  return {logits, loss};
}

Graph evaluation_graph(const Architecture& model, const PassShape& shape, CodeSource codes) {
  Graph graph;
  add_scoring(graph, model, shape);
  use_low_bit_products(graph, codes);
  return graph;
}

Graph decoding_graph(const Architecture& model, const PassShape& shape, int64_t slot_count, int64_t capacity) {
  Graph graph;
  const TensorType per_sequence{DType::i32, {shape.sequences}};
  Pass pass = begin_pass(graph, model, shape);
  pass.cache = {slot_count, capacity, graph.input(port::kSlots, per_sequence)};
  pass.predicted = graph.input(port::kPredicted, per_sequence);
  graph.output(port::kLogits, model.logits(Scope(pass), per_token_input(graph, port::kTokens, shape)));
  return graph;
}

Graph recurrent_graph(const Architecture& model, const PassShape& shape, bool sparse) {
  Graph graph;
  const TensorType per_sequence{DType::i32, {shape.sequences}};
  Pass pass = begin_pass(graph, model, shape);
  if (!pass.recurrence || (sparse && shape.length != 1))
    fail("decoding needs a state, and one token at a time to be sparse");
  pass.recurrence->sparse = sparse;
  if (sparse && pass.recurrence->packed) pass.recurrence->recent_count = graph.input(port::kRecentCount, per_sequence);
  pass.predicted = graph.input(port::kPredicted, per_sequence);
  graph.output(port::kLogits, model.logits(Scope(pass), per_token_input(graph, port::kTokens, shape)));
  use_low_bit_products(graph, CodeSource::variables);
  return graph;
}

std::vector<Parameter> parameters_of(const Architecture& model) { return evaluation_graph(model, {}).parameters; }

}  // namespace whelp
