#include "models/passes.h"

#include <tuple>

#include "core/error.h"
#include "models/loss.h"
#include "quant/frozen_weights.h"

namespace whelp {
namespace {

std::vector<Tap> add_taps(Graph& graph, const Architecture& model, const PassShape& shape) {
  std::vector<Tap> taps;
  Pass pass = begin_pass(model, shape, per_token_input(graph, port::kPositions, shape));
  pass.taps = &taps;
  std::ignore = model.logits(Scope(pass), per_token_input(graph, port::kTokens, shape));
  return taps;
}

}  // namespace

Value per_token_input(Graph& graph, const char* name, const PassShape& shape) {
  return graph.input(name, {DType::i32, {shape.tokens()}});
}

Pass begin_pass(const Architecture& model, const PassShape& shape, Value positions) {
  if (shape.length > model.context()) {
    refuse("a context of {} tokens is more than the model's {}", shape.length, model.context());
  }
  Pass pass{shape.precision, shape.length, positions, shape.packed, shape.stacked};
  if (shape.state != StateForm::none) {
    if (!memory_of(model).has_state()) refuse("only a recurrent model, such as BDH, has a state to carry");
    pass.recurrence = {.packed = shape.state == StateForm::int8};
  }
  return pass;
}

ModelMemory memory_of(const Architecture& model) {
  Graph graph;
  ModelMemory memory;
  Pass pass = begin_pass(model, {}, per_token_input(graph, port::kPositions, {}));
  pass.memory = &memory;
  std::ignore = model.logits(Scope(pass), per_token_input(graph, port::kTokens, {}));
  return memory;
}

Value add_logits(Graph& graph, const Architecture& model, const PassShape& shape, bool training) {
  Pass pass = begin_pass(model, shape, per_token_input(graph, port::kPositions, shape));
  pass.training = training;
  return model.logits(Scope(pass), per_token_input(graph, port::kTokens, shape));
}

Graph evaluation_graph(const Architecture& model, const PassShape& shape, std::optional<WeightForm> weights) {
  Graph graph;
  add_loss(add_logits(graph, model, shape), {model.vocabulary(), shape.loss_chunk});
  if (weights) {
    use_inference_weights(graph, *weights);
  } else {
    keep_frozen_weights_narrow(graph);
    use_low_bit_matmuls(graph, CodeSource::weights);
  }
  return graph;
}

Graph tapped_graph(const Architecture& model, const PassShape& shape, WeightForm weights, int layer, Tap& tap) {
  Graph graph;
  const Tap found = add_taps(graph, model, shape).at(layer);
  for (const auto& [name, value] :
       {std::pair{port::kQkv, found.qkv}, {port::kExcitation, found.excitation}, {port::kKeys, found.keys}}) {
    if (value) graph.output(name, value);
  }
  tap = {found.heads, found.group};
  use_inference_weights(graph, weights);
  return graph;
}

int count_tapped_layers(const Architecture& model) {
  Graph graph;
  return static_cast<int>(add_taps(graph, model, {}).size());
}

std::vector<Parameter> parameters_of(const Architecture& model) { return evaluation_graph(model, {}).parameters; }

}  // namespace whelp
