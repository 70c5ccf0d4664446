#include "graph/passes/checkpointing.h"

#include <algorithm>
#include <set>
#include <utility>

#include "graph/functions.h"
#include "graph/uses.h"

namespace whelp {
namespace {

/// A value this many times smaller than a checkpoint is kept too, as LoRA's low-rank activations are. Each takes a
/// whole pass over a large one to compute.
constexpr int64_t kNegligible = 16;

class Recomputer {
 public:
  Recomputer(Graph& graph, ValueId last_checkpoint)
      : graph_(graph),
        uses_(graph),
        end_(uses_.definition[last_checkpoint]),
        negligible_bytes_(graph.values[last_checkpoint].type.bytes() / kNegligible),
        twins_(graph.values.size(), kAbsent) {
    for (const ValueId id : checkpoints_of(graph)) borders_.insert(uses_.definition[id]);
  }

  std::vector<Node> run() && {
    for (const Node& node : graph_.nodes) {
      Node copy = node;
      if (node.backward) read_twins(copy.inputs);
      nodes_.push_back(std::move(copy));
    }
    return std::move(nodes_);
  }

 private:
  [[nodiscard]] bool is_checkpoint(ValueId id) const { return id != kAbsent && graph_.values[id].is_checkpoint; }

  /// As shared keys and values do. To compute such a value again, its own block's checkpoint would be needed long
  /// before its turn, and could not be offloaded.
  [[nodiscard]] bool reaches_later_block(ValueId id) const {
    const auto border = borders_.upper_bound(uses_.definition[id]);
    return border != borders_.end() && std::ranges::any_of(uses_.readers[id], [&](int reader) {
             return reader > *border && !graph_.nodes[reader].backward;
           });
  }

  /// A later block's backward pass may compute what it got from a formula again, from that formula's inputs.
  [[nodiscard]] bool serves_later_block(ValueId id) const {
    const auto is_handed_on = [&](ValueId result) {
      return result != kAbsent && !is_checkpoint(result) && reaches_later_block(result);
    };
    return reaches_later_block(id) || std::ranges::any_of(uses_.readers[id], [&](int reader) {
             const Node& node = graph_.nodes[reader];
             return node.op.is<op::Elementwise>() && std::ranges::any_of(node.outputs, is_handed_on);
           });
  }

  /// However small, such floats must not outlive their reader: together they would be the whole model.
  [[nodiscard]] bool is_dequantized(ValueId id) const {
    int index = uses_.definition[id];
    if (graph_.nodes[index].op.is<op::Rearrange>()) index = uses_.definition[graph_.nodes[index].inputs[0]];
    return index != Uses::kBeforeStart && graph_.nodes[index].op.is<op::DequantizeBlocks>();
  }

  /// The node that computes a value again, unless the value is kept.
  // NOLINTNEXTLINE(misc-no-recursion): as deep as a chain of sums in place
  [[nodiscard]] std::optional<Node> repetition_of(ValueId id) const {
    const int index = uses_.definition[id];
    if (index == Uses::kBeforeStart || index >= end_ || is_checkpoint(id)) return std::nullopt;
    const bool is_negligible = graph_.values[id].type.bytes() <= negligible_bytes_ && !is_dequantized(id);
    if (is_negligible || serves_later_block(id)) return std::nullopt;
    const Node& node = graph_.nodes[index];
    if (std::ranges::any_of(node.outputs, [&](ValueId output) { return is_checkpoint(output); })) {
      return norm_of_checkpoint(node);
    }
    // A node that adds in place uses up its addend, so it needs a new one that nothing else reads.
    for (const ValueId addend : node.addends) {
      if (addend != kAbsent && (uses_.readers[addend].size() > 1 || !repetition_of(addend))) return std::nullopt;
    }
    for (const ValueId input : node.inputs) {
      if (is_added_to(graph_, uses_, input) && !repetition_of(input)) return std::nullopt;
    }
    return traits(node.op).mutates ? std::nullopt : std::optional(node);
  }

  /// The sum that ends a block is fused with the norm that begins the next. Only the norm is done again.
  [[nodiscard]] std::optional<Node> norm_of_checkpoint(const Node& node) const {
    using Op = op::ResidualNorm;
    if (!node.op.is<Op>() || is_checkpoint(node.outputs[Op::kY])) return std::nullopt;
    return Node{node.op.as<Op>()->norm,
                {node.outputs[Op::kSum], node.inputs[Op::kWeight], node.inputs[Op::kBias]},
                {node.outputs[Op::kY], node.outputs[Op::kStatistics]},
                {kAbsent, kAbsent}};
  }

  // NOLINTNEXTLINE(misc-no-recursion): as deep as the way from one checkpoint to the next
  void read_twins(std::vector<ValueId>& ids) {
    for (ValueId& id : ids) {
      if (id == kAbsent) continue;
      if (std::optional<Node> again = twins_[id] == kAbsent ? repetition_of(id) : std::nullopt) {
        again->backward = true;
        read_twins(again->inputs);
        read_twins(again->addends);
        for (ValueId& output : again->outputs) {
          if (output == kAbsent) continue;
          twins_[output] = graph_.declare(graph_.values[output].type).id();
          output = twins_[output];
        }
        nodes_.push_back(std::move(*again));
      }
      if (twins_[id] != kAbsent) id = twins_[id];
    }
  }

  Graph& graph_;
  Uses uses_;
  int end_;
  int64_t negligible_bytes_;
  std::set<int> borders_;       // the nodes that compute checkpoints
  std::vector<ValueId> twins_;  // each forward value's recomputed counterpart
  std::vector<Node> nodes_;
};

}  // namespace

Value checkpoint(Value x) {
  x.graph().values[x.id()].is_checkpoint = true;
  return x;
}

std::vector<ValueId> checkpoints_of(const Graph& graph) {
  std::vector<ValueId> checkpoints;
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.outputs) {
      if (id != kAbsent && graph.values[id].is_checkpoint) checkpoints.push_back(id);
    }
  }
  return checkpoints;
}

void recompute_blocks(Graph& graph, int64_t blocks) {
  const std::vector<ValueId> checkpoints = checkpoints_of(graph);
  if (blocks == 0 || checkpoints.empty()) return;
  graph.nodes = Recomputer(graph, checkpoints[std::min(blocks, std::ssize(checkpoints) - 1)]).run();
}

}  // namespace whelp
