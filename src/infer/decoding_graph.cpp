#include "infer/decoding_graph.h"

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/sampling.h"

namespace whelp {

std::string port::block_tables(int32_t window) { return fmt::format("block tables for a window of {}", window); }

SamplerVariables::SamplerVariables(int64_t sequences, int64_t classes, int slot) {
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
  const SamplerVariables sampler(shape.sequences, decoding.classes, decoding.slot);
  const auto per_token = [&](const char* input, const VariableName& variable) {
    return steps ? graph.variable(variable, per_sequence) : per_token_input(graph, input, shape);
  };

  Pass pass = begin_pass(model, shape, per_token(port::kPositions, sampler.positions));
  pass.upcast_logits = true;
  pass.slot = decoding.slot;
  pass.cache = Pass::Cache{};
  for (const auto& [window, blocks] : decoding.cache.pool_blocks) {
    const TensorType tables{DType::i32, {shape.sequences, decoding.cache.table_blocks}};
    pass.cache->pools[window] = {blocks, graph.input(port::block_tables(window), tables)};
  }
  if (decoding.state_rows > 0) {
    pass.cache->state_rows = decoding.state_rows;
    pass.cache->state_slots = graph.input(port::kStateSlots, {DType::i32, {shape.sequences, 2}});
  }
  if (pass.recurrence && decoding.sparse) {
    pass.recurrence->sparse = true;
    if (pass.recurrence->packed) pass.recurrence->recent_count = graph.input(port::kRecentCount, per_sequence);
  }
  if (decoding.kind == Decoding::Kind::prefill) pass.predicted = graph.input(port::kPredicted, per_sequence);
  const Value logits = model.logits(Scope(pass), per_token(port::kTokens, sampler.tokens));
  graph.output(port::kLogits, logits);

  if (decoding.kind != Decoding::Kind::scores) {
    const Value settings = graph.input(port::kSampling, {DType::i32, {shape.sequences, kSamplingWords}});
    const Value seen = graph.variable(sampler.seen, {DType::i32, {shape.sequences, ceil_div(decoding.classes, 32)}});
    const Value sampled =
        sample(logits, settings, graph.variable(sampler.positions, per_sequence), seen, decoding.classes);
    graph.store(graph.variable(sampler.tokens, per_sequence), sampled);
    graph.output(port::kSampled, sampled);
  }
  use_inference_weights(graph, decoding.weights, BlockUse::decoding);
  return graph;
}

}  // namespace whelp
