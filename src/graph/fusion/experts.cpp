#include "graph/fusion/rules.h"

// A tensor with a row for each slot is several times as large as the layer's input. These rules save the passes over
// them that LoRA and SwiGLU would take.

namespace whelp::fusion {
namespace {

using Fused = op::FusedExpertMatmul;

/// The node that gives `id`, as a FusedExpertMatmul that has no finish yet.
std::optional<Node> product_of(const Matcher& graph, ValueId id) {
  const int index = graph.uses.definition[id];
  if (const auto* with_lora = graph.as<Fused>(index); with_lora && with_lora->finish == Fused::Finish::none) {
    return graph[index];
  }
  const auto* matmul = graph.as<op::ExpertMatmul>(index);
  if (matmul == nullptr || matmul->factor != 1) return std::nullopt;
  Node node = fused(Fused{*matmul}, graph[index].inputs, {id, kAbsent});
  node.inputs.resize(Fused::kGateUp + 1, kAbsent);
  return node;
}

bool have_same_routes(const Node& first, const Node& second) {
  return std::equal(first.inputs.begin(), first.inputs.begin() + op::Routes::kInputs, second.inputs.begin());
}

/// Lets a product end with the work of the node `pass`, unless that result may yet be added to another.
bool take_over(Node& product, const Matcher& graph, int pass, Fused::Finish finish) {
  Fused finished = *product.op.as<Fused>();
  const auto is_add = [&](int reader) { return graph.as<op::Add>(reader) != nullptr; };
  if (finished.matmul.tokens == op::TokenSide::output || !have_same_routes(product, graph[pass]) ||
      std::ranges::any_of(graph.uses.readers[graph[pass].outputs[0]], is_add)) {
    return false;
  }
  finished.finish = finish;
  product.op = finished;
  product.inputs[Fused::kWeights] = graph[pass].inputs[op::ExpertSwiGlu::kWeights];
  return true;
}

}  // namespace

std::optional<Rewrite> expert_matmul_with_lora(const Matcher& graph, int add) {
  using Op = op::ExpertMatmul;
  if (graph.as<op::Add>(add) == nullptr) return std::nullopt;
  const std::vector<ValueId>& terms = graph[add].inputs;
  for (const auto& [frozen, term] : {std::pair{terms[0], terms[1]}, std::pair{terms[1], terms[0]}}) {
    const int wide_at = graph.uses.definition[frozen];
    const int thin_at = graph.uses.definition[term];
    const auto* wide = graph.as<Op>(wide_at);
    const auto* thin = graph.as<Op>(thin_at);
    if (wide == nullptr || thin == nullptr || !graph.is_private(frozen) || !graph.is_private(term)) continue;
    std::optional<Node> node = product_of(graph, frozen);
    const std::vector<ValueId>& inputs = graph[thin_at].inputs;
    const int64_t rank = graph.type(inputs[Op::kX]).columns();
    // Rows that are not whole 16-byte chunks would keep the large matmul off the tensor cores.
    if (!node || rank % 8 != 0 || rank > graph.type(node->inputs[Op::kX]).columns() || inputs[Op::kScales] != kAbsent ||
        thin->tokens != (wide->tokens == op::TokenSide::output ? wide->tokens : op::TokenSide::none) ||
        thin->transposed != wide->transposed || !have_same_routes(*node, graph[thin_at])) {
      continue;
    }
    node->op = Fused{*wide, thin->factor};
    node->inputs[Fused::kLowRank] = inputs[Op::kX];
    node->inputs[Fused::kThinMatrices] = inputs[Op::kMatrices];
    node->outputs[Fused::kY] = graph[add].outputs[0];
    return Rewrite{add, std::move(*node), {wide_at, thin_at}};
  }
  return std::nullopt;
}

std::optional<Rewrite> expert_matmul_swiglu(const Matcher& graph, int swiglu) {
  if (graph.as<op::ExpertSwiGlu>(swiglu) == nullptr) return std::nullopt;
  const ValueId gate_up = graph[swiglu].inputs[op::ExpertSwiGlu::kGateUp];
  std::optional<Node> node = product_of(graph, gate_up);
  if (!node || !take_over(*node, graph, swiglu, Fused::Finish::swiglu)) return std::nullopt;
  node->outputs = {graph[swiglu].outputs[0], graph.is_private(gate_up) ? kAbsent : gate_up};
  return Rewrite{graph.uses.definition[gate_up], std::move(*node), {swiglu}};
}

std::optional<Rewrite> expert_matmul_swiglu_grad(const Matcher& graph, int grad) {
  using Op = op::ExpertSwiGluGrad;
  if (graph.as<Op>(grad) == nullptr) return std::nullopt;
  const ValueId dy = graph[grad].inputs[Op::kDy];
  std::optional<Node> node = product_of(graph, dy);
  if (!node || !graph.is_private(dy) || !take_over(*node, graph, grad, Fused::Finish::swiglu_grad)) return std::nullopt;
  node->inputs[Fused::kGateUp] = graph[grad].inputs[Op::kGateUp];
  node->outputs = graph[grad].outputs;
  return Rewrite{grad, std::move(*node), {graph.uses.definition[dy]}};
}

}  // namespace whelp::fusion
