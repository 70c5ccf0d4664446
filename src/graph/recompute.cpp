#include "graph/recompute.h"

#include <algorithm>
#include <utility>

#include "graph/functions.h"
#include "graph/uses.h"

namespace whelp {
namespace {

class Recomputer {
 public:
  explicit Recomputer(Graph& graph) : graph_(graph), uses_(graph), twins_(graph.values.size(), kAbsent) {
    for (int index = 0; index < uses_.end; ++index) {
      if (defines_landmark(graph.nodes[index])) last_landmark_ = index;
    }
  }

  std::vector<Node> run() && {
    for (const Node& node : graph_.nodes) {
      Node copy = node;
      if (node.backward) read_twins(copy);
      nodes_.push_back(std::move(copy));
    }
    return std::move(nodes_);
  }

 private:
  [[nodiscard]] bool defines_landmark(const Node& node) const {
    return std::ranges::any_of(node.outputs, [&](ValueId id) { return id != kAbsent && graph_.values[id].landmark; });
  }

  [[nodiscard]] bool can_repeat(int index) const {
    if (index == Uses::kBeforeStart || index >= last_landmark_) return false;
    const Node& node = graph_.nodes[index];
    // A node that added in place has used up its addend.
    return !defines_landmark(node) && !traits(node.op).mutates &&
           std::ranges::all_of(node.addends, [](ValueId id) { return id == kAbsent; });
  }

  // NOLINTNEXTLINE(misc-no-recursion): as deep as the way from one landmark to the next
  void read_twins(Node& node) {
    for (ValueId& id : node.inputs) {
      if (id == kAbsent || !can_repeat(uses_.definition[id])) continue;
      if (twins_[id] == kAbsent) {
        Node again = graph_.nodes[uses_.definition[id]];
        again.backward = true;
        read_twins(again);
        for (ValueId& output : again.outputs) {
          if (output == kAbsent) continue;
          twins_[output] = graph_.declare(graph_.values[output].type).id();
          output = twins_[output];
        }
        nodes_.push_back(std::move(again));
      }
      id = twins_[id];
    }
  }

  Graph& graph_;
  Uses uses_;
  int last_landmark_ = 0;
  std::vector<ValueId> twins_;  // each forward value's recomputed counterpart
  std::vector<Node> nodes_;
};

}  // namespace

Value landmark(Value x) {
  x.graph().values[x.id()].landmark = true;
  return x;
}

void recompute_between_landmarks(Graph& graph) { graph.nodes = Recomputer(graph).run(); }

}  // namespace whelp
