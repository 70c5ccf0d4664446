#include "graph/fusion/rules.h"

namespace whelp::fusion {

std::optional<Rewrite> residual_norm(const Matcher& graph, int add) {
  if (graph.as<op::Add>(add) == nullptr) return std::nullopt;
  const ValueId sum = graph[add].outputs[0];
  const auto norm = graph.reader<op::LayerNorm>(sum);
  if (!norm) return std::nullopt;

  op::ResidualNorm operation{*graph.as<op::LayerNorm>(*norm)};
  ValueId branch = graph[add].inputs[1];
  ValueId key = kAbsent;
  std::vector absorbed{*norm};
  if (const int dropout = graph.uses.definition[branch]; graph.as<op::Dropout>(dropout) && graph.is_private(branch)) {
    operation.dropout = graph.as<op::Dropout>(dropout)->site;
    branch = graph[dropout].inputs[0];
    key = graph[dropout].inputs[1];
    absorbed.push_back(dropout);
  }
  const Node& tail = graph[*norm];
  return Rewrite{add,
                 fused(operation, {branch, graph[add].inputs[0], tail.inputs[1], tail.inputs[2], key},
                       {sum, tail.outputs[0], tail.outputs[1]}),
                 absorbed};
}

std::optional<Rewrite> matmul_gelu(const Matcher& graph, int matmul) {
  if (!graph.is_plain_matmul(matmul)) return std::nullopt;
  const ValueId preactivation = graph[matmul].outputs[0];
  const auto gelu = graph.reader<op::Gelu>(preactivation);
  if (!gelu) return std::nullopt;
  return Rewrite{matmul,
                 fused(op::MatmulGelu{*graph.as<op::Matmul>(matmul)}, graph[matmul].inputs,
                       {graph[*gelu].outputs[0], graph.is_private(preactivation) ? kAbsent : preactivation}),
                 {*gelu}};
}

std::optional<Rewrite> loss_with_grad(const Matcher& graph, int loss) {
  const auto* forward = graph.as<op::CrossEntropy>(loss);
  if (forward == nullptr) return std::nullopt;
  const auto grad = graph.reader<op::CrossEntropyGrad>(graph[loss].inputs[0]);
  if (!grad || graph[*grad].inputs[1] != graph[loss].inputs[1] ||
      graph.as<op::CrossEntropyGrad>(*grad)->loss != *forward) {
    return std::nullopt;
  }
  return Rewrite{loss,
                 fused(op::CrossEntropyWithGrad{*forward}, graph[*grad].inputs,
                       {graph[*grad].outputs[0], graph[loss].outputs[0], graph[loss].outputs[1]}),
                 {*grad}};
}

std::optional<Rewrite> accumulate(const Matcher& graph, int add) {
  if (graph.as<op::Add>(add) == nullptr) return std::nullopt;
  const std::vector<ValueId>& terms = graph[add].inputs;
  for (const auto& [addend, term] : {std::pair{terms[0], terms[1]}, std::pair{terms[1], terms[0]}}) {
    const int producer = graph.uses.definition[term];
    if (producer == Uses::kBeforeStart || !graph.is_private(term) || !graph.may_be_added_to(addend, producer, add)) {
      continue;
    }
    Node node = graph[producer];
    const auto slot = std::ranges::find(node.outputs, term) - node.outputs.begin();
    if (!node.can_add_to(slot)) continue;
    node.outputs[slot] = graph[add].outputs[0];
    node.addends[slot] = addend;
    return Rewrite{producer, std::move(node), {add}};
  }
  return std::nullopt;
}

std::optional<Rewrite> matmul_gelu_grad(const Matcher& graph, int matmul) {
  if (!graph.is_plain_matmul(matmul)) return std::nullopt;
  const Node& gemm = graph[matmul];
  const auto grad = graph.reader<op::GeluGrad>(gemm.outputs[0]);
  if (!grad || gemm.inputs[op::Matmul::kBias] != kAbsent || !graph.is_private(gemm.outputs[0])) {
    return std::nullopt;
  }
  const ValueId dx = graph[*grad].outputs[0];
  Rewrite rewrite{matmul,
                  fused(op::MatmulGeluGrad{*graph.as<op::Matmul>(matmul)},
                        {gemm.inputs[0], gemm.inputs[1], graph[*grad].inputs[1]}, {dx, kAbsent}),
                  {*grad}};
  if (const auto sum = graph.reader<op::SumRows>(dx)) absorb_sum(rewrite, graph, *sum);
  return rewrite;
}

std::optional<Rewrite> residual_norm_grad(const Matcher& graph, int norm) {
  using Fused = op::ResidualNormGrad;
  if (graph.as<op::LayerNormGrad>(norm) == nullptr) return std::nullopt;
  Rewrite rewrite{norm, graph[norm], {}};
  Node& node = rewrite.node;
  Fused operation{.centered = graph.as<op::LayerNormGrad>(norm)->centered};
  node.inputs.resize(Fused::kKey + 1, kAbsent);
  node.outputs.resize(Fused::kBranchSums + 1, kAbsent);
  node.addends.resize(Fused::kBranchSums + 1, kAbsent);

  ValueId dbranch = node.outputs[Fused::kDx];
  if (const auto dropout = graph.reader<op::Dropout>(dbranch)) {
    operation.dropout = graph.as<op::Dropout>(*dropout)->site;
    node.inputs[Fused::kKey] = graph[*dropout].inputs[1];
    node.outputs[Fused::kDbranch] = dbranch = graph[*dropout].outputs[0];
    rewrite.absorbed.push_back(*dropout);
  }
  node.op = operation;
  const auto sum = graph.reader<op::SumRows>(dbranch);
  if (!sum) return std::nullopt;
  absorb_sum(rewrite, graph, *sum);
  return rewrite;
}

std::optional<Rewrite> attention_grad_sums(const Matcher& graph, int grad) {
  if (graph.as<op::AttentionGrad>(grad) == nullptr) return std::nullopt;
  const ValueId dqkv = graph[grad].outputs[0];
  const auto sum = graph.reader<op::SumRows>(dqkv);
  if (!sum) return std::nullopt;
  Rewrite rewrite{
      grad, fused(op::AttentionGradWithSums{*graph.as<op::AttentionGrad>(grad)}, graph[grad].inputs, {dqkv, kAbsent})};
  absorb_sum(rewrite, graph, *sum);
  return rewrite;
}

}  // namespace whelp::fusion
