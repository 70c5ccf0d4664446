#include "core/arithmetic.h"
#include "graph/fusion/rules.h"

// A reader of a neuron tensor takes the operands of its matmul instead. The matmul stays for any other reader, and is
// pruned if none is left.

namespace whelp::fusion {
namespace {

constexpr int64_t kChunkBytes = 16;

struct Projection {
  std::vector<ValueId> inputs;
  /// Absent for a plain matmul, which can be cut into any number of heads.
  std::optional<int> heads;
  DType dtype;
};

bool has_whole_chunks(const TensorType& type, int parts = 1) {
  return type.columns() / parts * size_of(type.dtype) % kChunkBytes == 0;
}

/// Whether the inputs of the node that defines a value keep their contents for as long as the value is read.
bool can_be_repeated(const Matcher& graph, ValueId id) {
  const int source = graph.uses.definition[id];
  for (int index = source + 1; index < graph.uses.last(id); ++index) {
    if (traits(graph[index].op).mutates) return false;
    for (const ValueId addend : graph[index].addends) {
      if (addend != kAbsent && std::ranges::count(graph[source].inputs, addend) > 0) return false;
    }
  }
  return true;
}

std::optional<Projection> projection_of(const Matcher& graph, ValueId neurons) {
  const int index = graph.uses.definition[neurons];
  if (index == Uses::kBeforeStart || graph.type(neurons).dtype != DType::bf16) return std::nullopt;
  const Node& node = graph[index];
  if (node.inputs.size() < 2 || node.addends[0] != kAbsent) return std::nullopt;
  const auto floats = [&](std::optional<int> heads) {
    return Projection{{node.inputs[0], node.inputs[1], kAbsent, kAbsent}, heads, DType::bf16};
  };
  std::optional<Projection> found;
  if (const auto* plain = graph.as<op::Matmul>(index)) {
    if (!plain->transpose_a && plain->transpose_b && node.inputs[op::Matmul::kBias] == kAbsent) found = floats({});
  } else if (const auto* per_head = graph.as<op::HeadMatmul>(index)) {
    if (per_head->result == op::HeadMatmul::Result::neurons) found = floats(per_head->heads);
  } else if (const auto* integer = graph.as<op::IntegerMatmul>(index)) {
    using Op = op::IntegerMatmul;
    const TensorType& x = graph.type(node.inputs[Op::kA]);
    if (integer->a_offset == 0 && x.columns() <= Op::kExactTerms &&
        graph.type(node.inputs[Op::kAScales]).elements() == x.rows() &&
        graph.type(node.inputs[Op::kBScales]).elements() == integer->heads) {
      found = {node.inputs, integer->heads, DType::i8};
    }
  }
  return found && has_whole_chunks(graph.type(node.inputs[0])) && can_be_repeated(graph, neurons) ? found
                                                                                                  : std::nullopt;
}

/// Only one that can be cut into these heads.
std::optional<Projection> projection_of(const Matcher& graph, ValueId neurons, int heads) {
  const auto found = projection_of(graph, neurons);
  return found && found->heads.value_or(heads) == heads && has_whole_chunks(graph.type(neurons), heads) ? found
                                                                                                        : std::nullopt;
}

std::vector<ValueId> joined(std::initializer_list<std::vector<ValueId>> lists) {
  std::vector<ValueId> all;
  for (const std::vector<ValueId>& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

/// A gate's gradient divides y by u, so u must have the very bits that made y. Hence both fuse, or neither does.
std::optional<Node> fused_gate_grad(const Matcher& graph, int grad) {
  using Op = op::ReluGateGrad;
  const Node& node = graph[grad];
  const auto u = projection_of(graph, node.inputs[Op::kU]);
  const auto dy = projection_of(graph, node.inputs[Op::kDy]);
  const int heads = u ? u->heads.value_or(1) : 1;
  if (!u || !dy || dy->heads || !has_whole_chunks(graph.type(node.inputs[Op::kY]), heads)) return std::nullopt;
  return fused(op::ProjectedGateGrad{*graph.as<Op>(grad), heads},
               joined({u->inputs, {dy->inputs[0], dy->inputs[1], node.inputs[Op::kY]}}), node.outputs);
}

}  // namespace

std::optional<Rewrite> projected_rotate(const Matcher& graph, int rotate) {
  using Op = op::ReluRotate;
  const auto* rotation = graph.as<Op>(rotate);
  if (rotation == nullptr) return std::nullopt;
  const Node& node = graph[rotate];
  const auto u = projection_of(graph, node.inputs[Op::kU], rotation->heads);
  if (!u) return std::nullopt;
  Rewrite rewrite{rotate, fused(op::ProjectedRotate{*rotation}, joined({u->inputs, {node.inputs[Op::kPositions]}}),
                                joined({node.outputs, {kAbsent}}))};
  const auto is_gradient = [&](int reader) { return graph.as<op::ReluRotateGrad>(reader) != nullptr; };
  if (std::ranges::any_of(graph.uses.readers[node.inputs[Op::kU]], is_gradient)) {
    const TensorType& keys = graph.type(node.outputs[Op::kKeys]);
    const int64_t bits = rotation->heads * round_up(keys.columns() / rotation->heads, op::ProjectedRotate::kActiveRun);
    rewrite.new_output = {DType::i32, {keys.rows(), bits / 32}};
  }
  return rewrite;
}

std::optional<Rewrite> projected_gate(const Matcher& graph, int gate) {
  using Op = op::ReluGate;
  if (graph.as<Op>(gate) == nullptr) return std::nullopt;
  const Node& node = graph[gate];
  const auto any_v = projection_of(graph, node.inputs[Op::kV]);
  const int heads = any_v ? any_v->heads.value_or(1) : 1;
  const auto u = projection_of(graph, node.inputs[Op::kU], heads);
  if (!u || !any_v || u->dtype != any_v->dtype) return std::nullopt;
  for (const int reader : graph.uses.readers[node.outputs[0]]) {
    if (graph.as<op::ReluGateGrad>(reader) != nullptr && !fused_gate_grad(graph, reader)) return std::nullopt;
  }
  return Rewrite{gate, fused(op::ProjectedGate{*graph.as<Op>(gate), heads},
                             joined({u->inputs, any_v->inputs, {node.inputs[Op::kKey]}}), node.outputs)};
}

std::optional<Rewrite> projected_gate_grad(const Matcher& graph, int grad) {
  using Op = op::ReluGateGrad;
  if (graph.as<Op>(grad) == nullptr) return std::nullopt;
  if (graph.as<op::ProjectedGate>(graph.uses.definition[graph[grad].inputs[Op::kY]]) == nullptr) return std::nullopt;
  const auto node = fused_gate_grad(graph, grad);
  return node ? std::optional(Rewrite{grad, *node}) : std::nullopt;
}

std::optional<Rewrite> projected_attention_grad(const Matcher& graph, int attention) {
  using Op = op::LinearAttentionGrad;
  const auto* grad = graph.as<Op>(attention);
  if (grad == nullptr) return std::nullopt;
  const Node& node = graph[attention];
  const ValueId dkeys = node.outputs[Op::kDkeys];
  const auto reader = graph.reader<op::ReluRotateGrad>(dkeys);
  if (!reader || !graph.is_private(dkeys) || node.inputs[Op::kState] != kAbsent ||
      !has_whole_chunks(graph.type(node.inputs[Op::kScores]))) {
    return std::nullopt;
  }
  // Autodiff sends the gradient of keys to the rotation that made them, and to no other.
  const int source = graph.uses.definition[node.inputs[Op::kKeys]];
  const auto* forward = graph.as<op::ProjectedRotate>(source);
  if (forward == nullptr || forward->rotation.heads != grad->attention.heads) return std::nullopt;
  const Node& rotate_grad = graph[*reader];
  const ValueId active = graph[source].outputs[op::ProjectedRotate::kActive];
  Rewrite rewrite{attention,
                  fused(op::ProjectedAttentionGrad{*grad, forward->rotation},
                        joined({node.inputs, {active, rotate_grad.inputs[op::ReluRotateGrad::kPositions]}}),
                        {rotate_grad.outputs[0], node.outputs[Op::kDvalues]}),
                  {*reader}};
  rewrite.node.addends[0] = rotate_grad.addends[0];
  return rewrite;
}

std::optional<Rewrite> dequantized_matmul(const Matcher& graph, int matmul) {
  const auto* plain = graph.as<op::Matmul>(matmul);
  if (plain == nullptr || !plain->transpose_a || plain->transpose_b) return std::nullopt;
  const Node& node = graph[matmul];
  const int source = graph.uses.definition[node.inputs[op::Matmul::kA]];
  const auto* dequantize = graph.as<op::Dequantize>(source);
  if (dequantize == nullptr || node.inputs[op::Matmul::kBias] != kAbsent) return std::nullopt;
  const std::vector<ValueId> inputs = joined({graph[source].inputs, {node.inputs[op::Matmul::kB]}});
  using Op = op::DequantizedMatmul;
  const TensorType& b = graph.type(inputs[Op::kB]);
  if (b.dtype != DType::bf16 || graph.type(node.outputs[0]).dtype != DType::f32 || !has_whole_chunks(b) ||
      !has_whole_chunks(graph.type(inputs[Op::kCodes])) || graph.type(inputs[Op::kScales]).elements() != b.rows() ||
      !can_be_repeated(graph, node.inputs[op::Matmul::kA])) {
    return std::nullopt;
  }
  return Rewrite{matmul, {Op{*dequantize}, inputs, node.outputs, node.addends}};
}

}  // namespace whelp::fusion
