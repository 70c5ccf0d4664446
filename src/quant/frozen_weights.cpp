#include "quant/frozen_weights.h"

#include <map>
#include <utility>

#include "graph/functions.h"

namespace whelp {
namespace {

struct Kept {
  /// As nodes read it.
  TensorType used_as;
  /// Absent unless it is in fp8.
  Value scale;
};

void retype(Graph& graph, ValueId variable, DType dtype) {
  keep_as(graph, variable, {dtype, graph.values[variable].type.shape});
}

}  // namespace

VariableName frozen_scale_name(const std::string& matrix) { return {Role::working_copy, matrix + ".scale"}; }

void keep_frozen_weights_narrow(Graph& graph, BlockUse use) {
  use_blocks(graph, use);
  std::map<ValueId, Kept> kept;
  for (const Parameter& parameter : graph.parameters) {
    const TensorType type = graph.values[parameter.value].type;
    if (parameter.quantization.weights != WeightFormat::floats || parameter.is_kept_as_blocks()) continue;
    if (!parameter.kept_as || size_of(*parameter.kept_as) >= size_of(type.dtype)) continue;
    const bool is_scaled = is_fp8(*parameter.kept_as);
    kept[parameter.value] = {
        type, is_scaled ? graph.variable(frozen_scale_name(parameter.name), {DType::f32, {1}}) : Value{}};
    retype(graph, parameter.value, *parameter.kept_as);
  }
  if (kept.empty()) return;
  for (const auto& [stack, parts] : graph.stacks) {
    if (!kept.contains(parts.front())) continue;
    kept[stack] = {graph.values[stack].type, kept.at(parts.front()).scale};
    retype(graph, stack, graph.values[parts.front()].type.dtype);
  }

  for (Node& node : std::exchange(graph.nodes, {})) {
    if (node.op.is<op::Embedding>() && kept.contains(node.inputs[0])) {
      const Value rows = embedding(graph[node.inputs[0]], graph[node.inputs[1]]);
      graph.append(op::Cast{}, {rows}, {graph[node.outputs[0]]});
      continue;
    }
    for (ValueId& id : node.inputs) {
      const auto found = kept.find(id);
      if (found == kept.end()) continue;
      const auto& [used_as, scale] = found->second;
      const Value upcast = graph.declare(used_as);
      if (scale) {
        graph.append(op::FromFp8{}, {graph[id], scale}, {upcast});
      } else {
        graph.append(op::Cast{}, {graph[id]}, {upcast});
      }
      graph.nodes.back().backward = node.backward;
      id = upcast.id();
    }
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace whelp
