#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "graph/uses.h"

// What fusion rules are written with. A rule looks at one node, and may propose a rewrite around it.

namespace whelp::fusion {

/// `node` takes the place of the node at `at`, and the `absorbed` ones go.
struct Rewrite {
  int at;
  Node node;
  std::vector<int> absorbed;
  /// The type of the node's last output, if that is a value which the graph does not have yet.
  std::optional<TensorType> new_output;
};

/// Questions that rules ask of a graph.
struct Matcher {
  const Graph& graph;
  Uses uses{graph};

  [[nodiscard]] const Node& operator[](int index) const { return graph.nodes[index]; }

  [[nodiscard]] const TensorType& type(ValueId id) const { return graph.values[id].type; }

  template <typename Kind>
  [[nodiscard]] const Kind* as(int index) const {
    return index == Uses::kBeforeStart ? nullptr : graph.nodes[index].op.as<Kind>();
  }

  /// Read once and by nothing else, so that it need not reach memory.
  [[nodiscard]] bool is_private(ValueId id) const {
    return uses.readers[id].size() == 1 && !uses.is_result[id] && !graph.values[id].is_checkpoint;
  }

  /// The first node of a kind whose first input is `id`.
  template <typename Kind>
  [[nodiscard]] std::optional<int> reader(ValueId id) const {
    for (const int index : uses.readers[id]) {
      if (as<Kind>(index) && graph.nodes[index].inputs[0] == id) return index;
    }
    return std::nullopt;
  }

  /// A matmul in its inputs' type that is written, not added.
  [[nodiscard]] bool is_plain_matmul(int index) const {
    if (as<op::Matmul>(index) == nullptr) return false;
    const Node& node = graph.nodes[index];
    return node.addends[0] == kAbsent &&
           graph.values[node.outputs[0]].type.dtype == graph.values[node.inputs[0]].type.dtype;
  }

  /// Whether the node at `at` may add to a value in place, on behalf of the node `sum`. Nothing may read the value
  /// afterwards, and a variable qualifies only if the graph replaces it anyway.
  [[nodiscard]] bool may_be_added_to(ValueId id, int at, int sum) const {
    const ValueInfo& info = graph.values[id];
    return (info.origin == Origin::node || uses.is_replaced[id]) && !info.is_checkpoint && !uses.is_result[id] &&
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

inline Node fused(Operation operation, std::vector<ValueId> inputs, std::vector<ValueId> outputs) {
  std::vector<ValueId> addends(outputs.size(), kAbsent);
  return {std::move(operation), std::move(inputs), std::move(outputs), std::move(addends)};
}

/// Lets the fused node's last output be that of a sum_rows.
inline void absorb_sum(Rewrite& rewrite, const Matcher& graph, int sum) {
  rewrite.node.outputs.back() = graph[sum].outputs[0];
  rewrite.node.addends.back() = graph[sum].addends[0];
  rewrite.absorbed.push_back(sum);
}

std::optional<Rewrite> gemv(const Matcher& graph, int index);

std::optional<Rewrite> residual_norm(const Matcher& graph, int add);
std::optional<Rewrite> matmul_gelu(const Matcher& graph, int matmul);
std::optional<Rewrite> loss_with_grad(const Matcher& graph, int loss);
std::optional<Rewrite> accumulate(const Matcher& graph, int add);
std::optional<Rewrite> matmul_gelu_grad(const Matcher& graph, int matmul);
std::optional<Rewrite> residual_norm_grad(const Matcher& graph, int norm);
std::optional<Rewrite> attention_grad_sums(const Matcher& graph, int grad);

std::optional<Rewrite> residual_norm_to_fp8(const Matcher& graph, int norm);
std::optional<Rewrite> residual_norm_grad_to_fp8(const Matcher& graph, int norm);
std::optional<Rewrite> map_to_fp8(const Matcher& graph, int cast);
std::optional<Rewrite> fp8_matmul_to_fp8(const Matcher& graph, int map);

std::optional<Rewrite> lora_swiglu(const Matcher& graph, int swiglu);
std::optional<Rewrite> lora_swiglu_grad(const Matcher& graph, int grad);
std::optional<Rewrite> matmul_onto_lora(const Matcher& graph, int add);
std::optional<Rewrite> matmul_swiglu(const Matcher& graph, int matmul);
std::optional<Rewrite> matmul_swiglu_grad(const Matcher& graph, int matmul);

std::optional<Rewrite> expert_matmul_with_lora(const Matcher& graph, int add);
std::optional<Rewrite> expert_matmul_swiglu(const Matcher& graph, int swiglu);
std::optional<Rewrite> expert_matmul_swiglu_grad(const Matcher& graph, int grad);

std::optional<Rewrite> projected_rotate(const Matcher& graph, int rotate);
std::optional<Rewrite> projected_gate(const Matcher& graph, int gate);
std::optional<Rewrite> projected_gate_grad(const Matcher& graph, int grad);
std::optional<Rewrite> projected_attention_grad(const Matcher& graph, int attention);
std::optional<Rewrite> dequantized_matmul(const Matcher& graph, int matmul);

}  // namespace whelp::fusion
