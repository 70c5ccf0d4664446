#include "graph/fusion/fusion.h"

#include <array>
#include <optional>
#include <utility>

#include "graph/fusion/elementwise.h"
#include "graph/fusion/rules.h"

namespace whelp {
namespace {

using namespace fusion;  // NOLINT(google-build-using-namespace)

using Rule = std::optional<Rewrite> (*)(const Matcher&, int);

constexpr std::array<std::pair<Fusion, Rule>, 25> kRules{{
    {Fusion::gemv, gemv},
    {Fusion::lora_swiglu, lora_swiglu_grad},
    {Fusion::lora_swiglu, lora_swiglu},
    {Fusion::expert_matmul, expert_matmul_with_lora},
    {Fusion::expert_matmul, expert_matmul_swiglu},
    {Fusion::expert_matmul, expert_matmul_swiglu_grad},
    {Fusion::residual_norm, residual_norm},
    {Fusion::matmul_gelu, matmul_gelu},
    {Fusion::loss_with_grad, loss_with_grad},
    {Fusion::accumulate, matmul_onto_lora},
    {Fusion::accumulate, accumulate},
    {Fusion::matmul_gelu_grad, matmul_gelu_grad},
    {Fusion::residual_norm_grad, residual_norm_grad},
    {Fusion::to_fp8, residual_norm_to_fp8},
    {Fusion::to_fp8, residual_norm_grad_to_fp8},
    {Fusion::to_fp8, map_to_fp8},
    {Fusion::fp8_matmul_to_fp8, fp8_matmul_to_fp8},
    {Fusion::attention_grad_sums, attention_grad_sums},
    {Fusion::projections, projected_rotate},
    {Fusion::projections, projected_gate},
    {Fusion::projections, projected_gate_grad},
    {Fusion::projections, projected_attention_grad},
    {Fusion::dequantized_matmul, dequantized_matmul},
    {Fusion::matmul_swiglu, matmul_swiglu},
    {Fusion::matmul_swiglu, matmul_swiglu_grad},
}};

/// Edits nodes in place and keeps their indices, so that a rewrite costs only as much as the nodes that it touches.
class Editor {
 public:
  explicit Editor(Graph& graph) : graph_(graph), matcher_{graph}, gone_(graph.nodes.size()) {}

  void apply(Rule rule) {
    for (int index = 0; index < std::ssize(graph_.nodes); ++index) {
      if (gone_[index]) continue;
      std::optional<Rewrite> rewrite = rule(matcher_, index);
      if (!rewrite || !matcher_.is_sound(*rewrite)) continue;
      if (rewrite->new_output) {
        rewrite->node.outputs.back() = graph_.declare(*rewrite->new_output).id();
        matcher_.uses.add_value();
      }
      for (const int absorbed : rewrite->absorbed) {
        matcher_.uses.forget(graph_.nodes[absorbed], absorbed);
        gone_[absorbed] = true;
      }
      Node& node = graph_.nodes[rewrite->at];
      matcher_.uses.forget(node, rewrite->at);
      rewrite->node.backward = node.backward;
      node = std::move(rewrite->node);
      matcher_.uses.record(node, rewrite->at);
    }
  }

  std::vector<Node> remaining_nodes() && {
    std::vector<Node> nodes;
    for (size_t index = 0; index < gone_.size(); ++index) {
      if (!gone_[index]) nodes.push_back(std::move(graph_.nodes[index]));
    }
    return nodes;
  }

 private:
  Graph& graph_;
  Matcher matcher_;
  std::vector<bool> gone_;
};

}  // namespace

std::set<Fusion> all_fusions() {
  std::set all{Fusion::elementwise};
  for (const auto& [name, rule] : kRules) all.insert(name);
  return all;
}

std::set<Fusion> common_fusions() {
  std::set<Fusion> common = all_fusions();
  for (const Fusion rule : {Fusion::expert_matmul, Fusion::fp8_matmul_to_fp8, Fusion::attention_grad_sums,
                            Fusion::projections, Fusion::dequantized_matmul, Fusion::matmul_swiglu})
    common.erase(rule);
  return common;
}

void fuse(Graph& graph, const std::set<Fusion>& rules) {
  Editor editor(graph);
  for (const auto& [name, rule] : kRules) {
    if (rules.contains(name)) editor.apply(rule);
  }
  graph.nodes = std::move(editor).remaining_nodes();
  // Some rules take over from a node without absorbing it, since it may have other readers.
  prune(graph);
  make_formulas(graph, rules.contains(Fusion::elementwise));
}

}  // namespace whelp
