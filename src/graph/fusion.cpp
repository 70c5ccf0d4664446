#include "graph/fusion.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "graph/uses.h"

namespace whelp {
namespace {

/// `node` takes the place of the node at `at`, and the `absorbed` ones go.
struct Rewrite {
  int at;
  Node node;
  std::vector<int> absorbed;
};

/// Questions that rules ask of a graph.
struct Matcher {
  const Graph& graph;
  Uses uses{graph};

  [[nodiscard]] const Node& operator[](int index) const { return graph.nodes[index]; }

  template <typename Kind>
  [[nodiscard]] const Kind* as(int index) const {
    return index == Uses::kBeforeStart ? nullptr : std::get_if<Kind>(&graph.nodes[index].op);
  }

  /// Read once and by nothing else, so that it need not reach memory.
  [[nodiscard]] bool is_private(ValueId id) const {
    return uses.readers[id].size() == 1 && !uses.is_result[id] && !graph.values[id].landmark;
  }

  /// The first node of a kind whose first input is `id`.
  template <typename Kind>
  [[nodiscard]] std::optional<int> reader(ValueId id) const {
    for (const int index : uses.readers[id]) {
      if (as<Kind>(index) && graph.nodes[index].inputs[0] == id) return index;
    }
    return std::nullopt;
  }

  /// A product in its inputs' type that is written, not added.
  [[nodiscard]] bool is_plain_product(int index) const {
    if (as<op::Matmul>(index) == nullptr) return false;
    const Node& node = graph.nodes[index];
    return node.addends[0] == kAbsent &&
           graph.values[node.outputs[0]].type.dtype == graph.values[node.inputs[0]].type.dtype;
  }

  /// Whether the node at `at` may add to a value in place, on behalf of the node `sum`. Nothing may read the value
  /// afterwards, and a variable qualifies only if the graph replaces it anyway.
  [[nodiscard]] bool may_be_added_to(ValueId id, int at, int sum) const {
    const ValueInfo& info = graph.values[id];
    return (info.origin == Origin::node || uses.is_replaced[id]) && !info.landmark && !uses.is_result[id] &&
           uses.definition[id] < at && std::ranges::count(uses.readers[id], sum) == 1 &&
           std::ranges::all_of(uses.readers[id], [&](int reader) { return reader < at || reader == sum; });
  }

  /// Whether the fused node, at its new place, sees what the absorbed nodes saw at theirs.
  [[nodiscard]] bool is_sound(const Rewrite& rewrite) const {
    const auto is_ready = [&](ValueId id) { return uses.definition[id] < rewrite.at; };
    if (!std::ranges::all_of(rewrite.node.reads(), is_ready)) return false;
    for (const int index : rewrite.absorbed) {
      for (const ValueId addend : graph.nodes[index].addends) {
        if (addend != kAbsent && !may_be_added_to(addend, rewrite.at, index)) return false;
      }
      for (int between = std::min(index, rewrite.at) + 1; between < std::max(index, rewrite.at); ++between) {
        if (traits(graph.nodes[between].op).mutates) return false;
      }
    }
    return true;
  }
};

Node fused(Operation operation, std::vector<ValueId> inputs, std::vector<ValueId> outputs) {
  std::vector<ValueId> addends(outputs.size(), kAbsent);
  return {std::move(operation), std::move(inputs), std::move(outputs), std::move(addends)};
}

/// Lets the fused node's last output be that of a sum_rows.
void absorb_sum(Rewrite& rewrite, const Matcher& graph, int sum) {
  rewrite.node.outputs.back() = graph[sum].outputs[0];
  rewrite.node.addends.back() = graph[sum].addends[0];
  rewrite.absorbed.push_back(sum);
}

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
  if (!graph.is_plain_product(matmul)) return std::nullopt;
  const ValueId product = graph[matmul].outputs[0];
  const auto gelu = graph.reader<op::Gelu>(product);
  if (!gelu) return std::nullopt;
  return Rewrite{matmul,
                 fused(op::MatmulGelu{*graph.as<op::Matmul>(matmul)}, graph[matmul].inputs,
                       {graph[*gelu].outputs[0], graph.is_private(product) ? kAbsent : product}),
                 {*gelu}};
}

std::optional<Rewrite> loss_with_grad(const Matcher& graph, int loss) {
  const auto* forward = graph.as<op::CrossEntropy>(loss);
  if (forward == nullptr) return std::nullopt;
  const auto grad = graph.reader<op::CrossEntropyGrad>(graph[loss].inputs[0]);
  if (!grad || graph[*grad].inputs[1] != graph[loss].inputs[1] ||
      graph.as<op::CrossEntropyGrad>(*grad)->classes != forward->classes) {
    return std::nullopt;
  }
  return Rewrite{loss,
                 fused(op::CrossEntropyWithGrad{forward->classes}, graph[*grad].inputs,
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
    if ((traits(node.op).addable_outputs >> slot & 1U) == 0 || node.addends[slot] != kAbsent) continue;
    node.outputs[slot] = graph[add].outputs[0];
    node.addends[slot] = addend;
    return Rewrite{producer, std::move(node), {add}};
  }
  return std::nullopt;
}

std::optional<Rewrite> matmul_gelu_grad(const Matcher& graph, int matmul) {
  if (!graph.is_plain_product(matmul)) return std::nullopt;
  const Node& product = graph[matmul];
  const auto grad = graph.reader<op::GeluGrad>(product.outputs[0]);
  if (!grad || product.inputs[op::Matmul::kBias] != kAbsent || !graph.is_private(product.outputs[0])) {
    return std::nullopt;
  }
  const ValueId dx = graph[*grad].outputs[0];
  Rewrite rewrite{matmul,
                  fused(op::MatmulGeluGrad{*graph.as<op::Matmul>(matmul)},
                        {product.inputs[0], product.inputs[1], graph[*grad].inputs[1]}, {dx, kAbsent}),
                  {*grad}};
  if (const auto sum = graph.reader<op::SumRows>(dx)) absorb_sum(rewrite, graph, *sum);
  return rewrite;
}

std::optional<Rewrite> residual_norm_grad(const Matcher& graph, int norm) {
  using Fused = op::ResidualNormGrad;
  if (graph.as<op::LayerNormGrad>(norm) == nullptr) return std::nullopt;
  Rewrite rewrite{norm, graph[norm], {}};
  Node& node = rewrite.node;
  node.op = Fused{};
  node.inputs.resize(Fused::kKey + 1, kAbsent);
  node.outputs.resize(Fused::kBranchSums + 1, kAbsent);
  node.addends.resize(Fused::kBranchSums + 1, kAbsent);

  ValueId dbranch = node.outputs[Fused::kDx];
  if (const auto dropout = graph.reader<op::Dropout>(dbranch)) {
    node.op = Fused{graph.as<op::Dropout>(*dropout)->site};
    node.inputs[Fused::kKey] = graph[*dropout].inputs[1];
    node.outputs[Fused::kDbranch] = dbranch = graph[*dropout].outputs[0];
    rewrite.absorbed.push_back(*dropout);
  }
  const auto sum = graph.reader<op::SumRows>(dbranch);
  if (!sum) return std::nullopt;
  absorb_sum(rewrite, graph, *sum);
  return rewrite;
}

using Rule = std::optional<Rewrite> (*)(const Matcher&, int);

constexpr std::array<std::pair<Fusion, Rule>, 6> kRules{{
    {Fusion::residual_norm, residual_norm},
    {Fusion::matmul_gelu, matmul_gelu},
    {Fusion::loss_with_grad, loss_with_grad},
    {Fusion::accumulate, accumulate},
    {Fusion::matmul_gelu_grad, matmul_gelu_grad},
    {Fusion::residual_norm_grad, residual_norm_grad},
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
  std::set<Fusion> all;
  for (const auto& [name, rule] : kRules) all.insert(name);
  return all;
}

void fuse(Graph& graph, const std::set<Fusion>& rules) {
  Editor editor(graph);
  for (const auto& [name, rule] : kRules) {
    if (rules.contains(name)) editor.apply(rule);
  }
  graph.nodes = std::move(editor).remaining_nodes();
}

}  // namespace whelp
