#include "models/passes.h"

#include <tuple>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/sampling.h"
#include "models/loss.h"
#include "quant/frozen_weights.h"

namespace whelp {
namespace {

Value per_token_input(Graph& graph, const char* name, const PassShape& shape) {
  return graph.input(name, {DType::i32, {shape.tokens()}});
}

Pass begin_pass(const Architecture& model, const PassShape& shape, Value positions) {
  if (shape.length > model.context()) {
    refuse("a context of {} tokens is more than the model's {}", shape.length, model.context());
  }
  Pass pass{shape.precision, shape.length, positions, shape.packed, shape.stacked};
  if (shape.state != StateForm::none) {
    if (!model.is_recurrent()) refuse("only a recurrent model, such as BDH, has a state to carry");
    pass.recurrence = {.packed = shape.state == StateForm::int8};
  }
  return pass;
}

std::vector<Tap> add_taps(Graph& graph, const Architecture& model, const PassShape& shape) {
  std::vector<Tap> taps;
  Pass pass = begin_pass(model, shape, per_token_input(graph, port::kPositions, shape));
  pass.taps = &taps;
  std::ignore = model.logits(Scope(pass), per_token_input(graph, port::kTokens, shape));
  return taps;
}

}  // namespace

Value add_logits(Graph& graph, const Architecture& model, const PassShape& shape, bool training) {
  Pass pass = begin_pass(model, shape, per_token_input(graph, port::kPositions, shape));
  pass.training = training;
  return model.logits(Scope(pass), per_token_input(graph, port::kTokens, shape));
}

Graph evaluation_graph(const Architecture& model, const PassShape& shape, std::optional<WeightForm> weights) {
  Graph graph;
  add_loss(add_logits(graph, model, shape), {model.vocabulary(), shape.loss_chunk});
  if (weights) {
    use_inference_weights(graph, model, *weights);
  } else {
    keep_frozen_weights_narrow(graph);
    use_low_bit_matmuls(graph, CodeSource::weights);
  }
  return graph;
}

DrawVariables::DrawVariables(int64_t sequences, int64_t classes, int slot) {
  const auto name = [&](const char* part) {
    return VariableName{Role::cache, fmt::format("{} of {} x {} in slot {}", part, sequences, classes, slot)};
  };
  tokens = name("tokens");
  positions = name("positions");
  seen = name("seen");
}

Graph decoding_graph(const Architecture& model, const PassShape& shape, const Decoding& decoding) {
  const bool steps = decoding.kind == Decoding::Kind::step;
  if (steps ? shape.length != 1 : decoding.sparse) fail("a step takes one token, and only a step is sparse");
  Graph graph;
  const TensorType per_sequence{DType::i32, {shape.sequences}};
  const DrawVariables draw(shape.sequences, decoding.classes, decoding.slot);
  const auto per_token = [&](const char* input, const VariableName& variable) {
    return steps ? graph.variable(variable, per_sequence) : per_token_input(graph, input, shape);
  };

  Pass pass = begin_pass(model, shape, per_token(port::kPositions, draw.positions));
  pass.upcast_logits = true;
  pass.slot = decoding.slot;
  if (!pass.recurrence) {
    pass.cache = {decoding.slot_count, decoding.capacity, graph.input(port::kSlots, per_sequence)};
  } else if (decoding.sparse) {
    pass.recurrence->sparse = true;
    if (pass.recurrence->packed) pass.recurrence->recent_count = graph.input(port::kRecentCount, per_sequence);
  }
  if (decoding.kind == Decoding::Kind::chunk) pass.predicted = graph.input(port::kPredicted, per_sequence);
  const Value logits = model.logits(Scope(pass), per_token(port::kTokens, draw.tokens));
  graph.output(port::kLogits, logits);

  if (decoding.kind != Decoding::Kind::scores) {
    const Value settings = graph.input(port::kSampling, {DType::i32, {shape.sequences, kSamplingWords}});
    const Value seen = graph.variable(draw.seen, {DType::i32, {shape.sequences, ceil_div(decoding.classes, 32)}});
    const Value drawn = sample(logits, settings, graph.variable(draw.positions, per_sequence), seen, decoding.classes);
    graph.store(graph.variable(draw.tokens, per_sequence), drawn);
    graph.output(port::kDrawn, drawn);
  }
  use_inference_weights(graph, model, decoding.weights);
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
  use_inference_weights(graph, model, weights);
  return graph;
}

int count_tapped_layers(const Architecture& model) {
  Graph graph;
  return static_cast<int>(add_taps(graph, model, {}).size());
}

std::vector<Parameter> parameters_of(const Architecture& model) { return evaluation_graph(model, {}).parameters; }

}  // namespace whelp
