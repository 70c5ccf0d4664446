#include "infer/decoding_graph.h"

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/sampling.h"

namespace whelp {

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
  use_inference_weights(graph, decoding.weights);
  return graph;
}

}  // namespace whelp
