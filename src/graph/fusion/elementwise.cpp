#include "graph/fusion/elementwise.h"

#include <algorithm>
#include <list>
#include <map>
#include <set>
#include <utility>

#include "graph/fusion/chain.h"

namespace whelp {
namespace {

using fusion::as_primitive;
using fusion::Chain;
using fusion::elementwise_node;

/// Of a formula. More would not fit a GPU thread's registers, or a CPU's first cache.
constexpr size_t kMostSteps = 96;
/// Of what the backward pass computes again for one value.
constexpr int kMostRepeatedSteps = 32;
/// Each node is compared with this many groups at most, so the pass takes linear time.
constexpr size_t kMostOpenGroups = 16;

bool have_one_shape(const Graph& graph, ValueId a, ValueId b) {
  const TensorType& first = graph.values[a].type;
  const TensorType& second = graph.values[b].type;
  return first.rows() == second.rows() && first.columns() == second.columns();
}

/// Each part becomes a node of its own, which joins the chain that reads it.
void take_splits_apart(Graph& graph) {
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (!node.op.is<op::Split>()) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    for (int64_t column = 0; const ValueId part : node.outputs) {
      graph.nodes.push_back(
          {op::Primitive{Scalar::identity, {}, column}, node.inputs, {part}, {kAbsent}, node.backward});
      column += graph.values[part].type.columns();
    }
  }
  prune(graph);
}

/// Gives the backward pass its own copy of each primitive whose result only primitives read, and which follows from a
/// single tensor that is in memory anyway.
class Rematerializer {
 public:
  explicit Rematerializer(Graph& graph) : graph_(graph), uses_(graph) {}

  std::vector<Node> run() && {
    for (const Node& node : graph_.nodes) {
      Node copy = node;
      if (!node.backward) {
        consider(node);
      } else if (node.op.is<op::Primitive>()) {
        read_twins(copy.inputs);
      } else if (!as_primitive(graph_, node)) {
        twins_.clear();  // one that lived past this node would have to be stored
      }
      nodes_.push_back(std::move(copy));
    }
    return std::move(nodes_);
  }

 private:
  struct Recipe {
    ValueId source = kAbsent;
    int steps = 1;
  };

  [[nodiscard]] bool reaches_memory(ValueId id) const {
    return uses_.is_result[id] || graph_.values[id].is_checkpoint ||
           std::ranges::any_of(uses_.readers[id], [&](int index) {
             const Node& reader = graph_.nodes[index];
             return !as_primitive(graph_, reader) || !have_one_shape(graph_, id, reader.outputs[0]);
           });
  }

  void consider(const Node& node) {
    if (!node.op.is<op::Primitive>() || reaches_memory(node.outputs[0])) return;
    if (std::ranges::any_of(node.inputs, [&](ValueId id) { return is_added_to(graph_, uses_, id); })) return;
    const int64_t elements = graph_.values[node.outputs[0]].type.elements();
    Recipe recipe;
    for (const ValueId id : std::set(node.inputs.begin(), node.inputs.end())) {
      // What is broadcast costs next to nothing to keep.
      if (id == kAbsent || graph_.values[id].type.elements() < elements) continue;
      const Recipe before = recipes_.contains(id) ? recipes_.at(id) : Recipe{id, 0};
      recipe.steps += before.steps;
      if (before.source == kAbsent) continue;
      if (recipe.source != kAbsent && recipe.source != before.source) return;
      recipe.source = before.source;
    }
    if (recipe.steps <= kMostRepeatedSteps) recipes_[node.outputs[0]] = recipe;
  }

  // NOLINTNEXTLINE(misc-no-recursion): kMostRepeatedSteps deep at most
  void read_twins(std::vector<ValueId>& ids) {
    for (ValueId& id : ids) {
      if (!recipes_.contains(id)) continue;
      if (!twins_.contains(id)) {
        Node again = graph_.nodes[uses_.definition[id]];
        again.backward = true;
        read_twins(again.inputs);
        again.outputs = {twins_[id] = graph_.declare(graph_.values[id].type).id()};
        nodes_.push_back(std::move(again));
      }
      id = twins_.at(id);
    }
  }

  Graph& graph_;
  Uses uses_;
  std::map<ValueId, Recipe> recipes_;
  std::map<ValueId, ValueId> twins_;
  std::vector<Node> nodes_;
};

/// Walks the nodes in order and gathers them into groups. A group runs where its last node was, so it stays open only
/// until another node needs one of its results or overwrites one of its inputs.
class Grouper {
 public:
  Grouper(const Graph& graph, bool fuses)
      : graph_(graph),
        uses_(graph),
        is_stored_(ending_in_a_variable(graph)),
        fuses_(fuses),
        placed_(graph.nodes.size()) {}

  std::vector<Node> run() && {
    for (int index = 0; index < uses_.end; ++index) {
      const Node& node = graph_.nodes[index];
      close_if([&](const Group& group) { return !fuses_ || disturbs(node, group); });
      if (as_primitive(graph_, node)) {
        add_primitive(index);
      } else if (node.op.is<op::Concat>()) {
        add_concat(index);
      } else {
        close_if([&](const Group& group) { return feeds(group, node); });
        placed_[index] = {node};
      }
    }
    close_if([](const Group&) { return true; });
    std::vector<Node> nodes;
    for (std::vector<Node>& here : placed_) std::ranges::move(here, std::back_inserter(nodes));
    return nodes;
  }

 private:
  /// Indices of nodes, in order.
  using Group = std::vector<int>;

  [[nodiscard]] bool computes(const Group& group, ValueId id) const {
    return id != kAbsent && std::ranges::binary_search(group, uses_.definition[id]);
  }
  [[nodiscard]] bool reads(const Group& group, ValueId id) const {
    return id != kAbsent &&
           std::ranges::any_of(group, [&](int index) { return std::ranges::count(graph_.nodes[index].inputs, id); });
  }
  [[nodiscard]] bool feeds(const Group& group, const Node& node) const {
    return std::ranges::any_of(node.reads(), [&](ValueId id) { return computes(group, id); });
  }

  /// Whether the group must run before the node, although the node may need nothing of it.
  [[nodiscard]] bool disturbs(const Node& node, const Group& group) const {
    // A value that is stored replaces its variable, and may do so from the first term that is added to it.
    const auto is_stored = [&](ValueId id) { return id != kAbsent && is_stored_[id]; };
    return traits(node.op).mutates || node.backward != graph_.nodes[group.front()].backward ||
           std::ranges::any_of(node.outputs, is_stored) ||
           std::ranges::any_of(node.addends, [&](ValueId id) { return reads(group, id); });
  }

  void add_primitive(int index) {
    const Node& node = graph_.nodes[index];
    const ValueId result = node.outputs[0];
    Group joined{index};
    for (auto group = open_.begin(); group != open_.end();) {
      const bool shares_an_input = std::ranges::any_of(node.inputs, [&](ValueId id) {
        return reads(*group, id) && graph_.values[id].type.elements() >= graph_.values[result].type.elements();
      });
      if ((shares_an_input || feeds(*group, node)) && joined.size() + group->size() <= kMostSteps &&
          have_one_shape(graph_, result, graph_.nodes[group->front()].outputs[0])) {
        joined.insert(joined.end(), group->begin(), group->end());
        group = open_.erase(group);
      } else {
        ++group;
      }
    }
    close_if([&](const Group& group) { return feeds(group, node); });
    std::ranges::sort(joined);
    // Gradient checkpointing could not repeat a kernel that reached into the next block.
    if (is_stored_[result] || graph_.values[result].is_checkpoint) return close(joined);
    open_.push_back(std::move(joined));
    if (open_.size() > kMostOpenGroups) close_if([&](const Group& group) { return &group == &open_.front(); });
  }

  /// The groups that compute its parts write them in place.
  void add_concat(int index) {
    const Node& node = graph_.nodes[index];
    std::vector<Chain::Store> parts;
    for (int64_t column = 0; const ValueId id : node.inputs) {
      parts.push_back({id, node.outputs[0], column});
      column += graph_.values[id].type.columns();
    }
    std::vector<Chain> chains;
    std::erase_if(open_, [&](const Group& group) {
      if (!feeds(group, node)) return false;
      const auto is_its_part = [&](const Chain::Store& part) { return computes(group, part.value); };
      Chain chain(graph_, uses_, group, index);
      std::ranges::copy_if(parts, std::back_inserter(chain.stores), is_its_part);
      if (chain.fits(graph_)) {
        chains.push_back(std::move(chain));
        std::erase_if(parts, is_its_part);
      } else {
        close(group);
      }
      return true;
    });
    for (const Chain::Store& part : parts) chains.emplace_back(graph_, uses_, Group{}).stores = {part};
    placed_[index] = {elementwise_node(graph_, uses_, chains, index)};
  }

  template <typename Predicate>
  void close_if(Predicate predicate) {
    open_.remove_if([&](const Group& group) { return predicate(group) && (close(group), true); });
  }

  void close(std::span<const int> group) {
    // Sums and casts alone have kernels that need no compiling.
    if (std::ranges::none_of(group, [&](int index) { return graph_.nodes[index].op.is<op::Primitive>(); })) {
      for (const int index : group) placed_[index] = {graph_.nodes[index]};
      return;
    }
    std::vector<Node>& here = placed_[group.back()];
    while (!group.empty()) {
      size_t count = group.size();
      while (!Chain(graph_, uses_, group.first(count)).fits(graph_)) --count;
      const Chain chain(graph_, uses_, group.first(count));
      here.push_back(elementwise_node(graph_, uses_, {&chain, 1}, chain.nodes.back()));
      group = group.subspan(count);
    }
  }

  const Graph& graph_;
  Uses uses_;
  std::vector<bool> is_stored_;
  bool fuses_;
  std::list<Group> open_;
  /// What takes each node's place.
  std::vector<std::vector<Node>> placed_;
};

}  // namespace

void make_formulas(Graph& graph, bool fuses) {
  const auto needs_one = [](const Node& node) {
    return node.op.is<op::Primitive>() || node.op.is<op::Split>() || node.op.is<op::Concat>();
  };
  if (std::ranges::none_of(graph.nodes, needs_one)) return;
  take_splits_apart(graph);
  if (fuses) {
    graph.nodes = Rematerializer(graph).run();
    prune(graph);
  }
  graph.nodes = Grouper(graph, fuses).run();
}

}  // namespace whelp
