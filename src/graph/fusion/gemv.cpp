#include <array>

#include "graph/fusion/rules.h"

namespace whelp::fusion {
namespace {

using Fused = op::FusedGemv;

/// Each GEMV that reads a norm's result computes the norm again, which for a few rows is cheaper than a kernel. The
/// last one takes it out of the graph.
void absorb_norm(const Matcher& graph, Rewrite& rewrite, Fused& attributes) {
  std::vector<ValueId>& inputs = rewrite.node.inputs;
  const ValueId x = inputs[op::Gemv::kX];
  const int norm = graph.uses.definition[x];
  if (graph.as<op::LayerNorm>(norm) == nullptr || graph.uses.is_result[x]) return;
  const ValueId statistics = graph[norm].outputs[op::LayerNorm::kStatistics];
  const auto is_thin = [&](int reader) { return graph.as<op::Gemv>(reader) != nullptr; };
  if (graph.uses.last(statistics) != norm || !std::ranges::all_of(graph.uses.readers[x], is_thin)) return;

  attributes.norm = *graph.as<op::LayerNorm>(norm);
  inputs[op::Gemv::kX] = graph[norm].inputs[op::LayerNorm::kX];
  inputs[Fused::kNormWeight] = graph[norm].inputs[op::LayerNorm::kWeight];
  inputs[Fused::kNormBias] = graph[norm].inputs[op::LayerNorm::kBias];
  if (graph.uses.readers[x].size() == 1) rewrite.absorbed.push_back(norm);
}

/// If the node is the last of silu_gate(gate, up): the other two, of which the first reads the gate.
std::optional<std::array<int, 2>> silu_before(const Matcher& graph, int last, ValueId up) {
  const auto is = [&](int index, Scalar function) {
    const auto* primitive = graph.as<op::Primitive>(index);
    return primitive != nullptr && primitive->function == function &&
           std::ranges::all_of(graph[index].inputs,
                               [&](ValueId id) { return id != kAbsent && graph.type(id) == graph.type(up); });
  };
  if (!is(last, Scalar::multiply) || graph[last].inputs[1] != up) return std::nullopt;
  const int silu = graph.uses.definition[graph[last].inputs[0]];
  if (!is(silu, Scalar::multiply) || !graph.is_private(graph[silu].outputs[0])) return std::nullopt;
  const int sigmoid = graph.uses.definition[graph[silu].inputs[1]];
  if (!is(sigmoid, Scalar::sigmoid) || !graph.is_private(graph[sigmoid].outputs[0])) return std::nullopt;
  return graph[sigmoid].inputs[0] == graph[silu].inputs[0] ? std::optional(std::array{sigmoid, silu}) : std::nullopt;
}

void absorb_reader(const Matcher& graph, Rewrite& rewrite, Fused& attributes) {
  const ValueId result = rewrite.node.outputs[0];
  if (!graph.is_private(result)) return;
  const int reader = graph.uses.readers[result].front();
  const std::vector<ValueId>& read = graph[reader].inputs;
  const auto silu = silu_before(graph, reader, result);
  ValueId other = silu ? graph[silu->front()].inputs[0] : kAbsent;
  if (graph.as<op::Add>(reader)) other = read[read[0] == result ? 1 : 0];
  if (other != kAbsent && graph.uses.definition[other] >= rewrite.at) return;

  if (graph.as<op::Gelu>(reader)) {
    attributes.finish = Fused::Finish::gelu;
  } else if (graph.as<op::Add>(reader)) {
    attributes.finish = Fused::Finish::add;
  } else if (silu) {
    rewrite.absorbed.insert(rewrite.absorbed.end(), silu->begin(), silu->end());
    attributes.finish = Fused::Finish::silu_gate;
  } else {
    return;
  }
  rewrite.node.inputs[Fused::kOther] = other;
  rewrite.node.outputs = graph[reader].outputs;
  rewrite.absorbed.push_back(reader);
}

}  // namespace

std::optional<Rewrite> gemv(const Matcher& graph, int index) {
  if (graph.as<op::Gemv>(index) == nullptr) return std::nullopt;
  Rewrite rewrite{index, fused(Fused{}, graph[index].inputs, graph[index].outputs), {}};
  rewrite.node.inputs.resize(Fused::kOther + 1, kAbsent);
  Fused attributes;
  absorb_norm(graph, rewrite, attributes);
  absorb_reader(graph, rewrite, attributes);
  rewrite.node.op = attributes;
  return rewrite;
}

}  // namespace whelp::fusion
