#include "graph/passes/reductions.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

#include "core/error.h"
#include "graph/uses.h"

namespace whelp {
namespace {

/// Whatever else lay in a stored value's variable was dead before the value was computed, so only its own uses count.
int last_touch(const Uses& uses, ValueId id) {
  return uses.readers[id].empty() ? uses.definition[id] : uses.readers[id].back();
}

bool is_reduction(const Node& node) { return node.op.is<op::StartReduction>() || node.op.is<op::FinishReductions>(); }

}  // namespace

void add_reductions(std::span<const Value> stored, int64_t bucket_bytes) {
  if (stored.empty()) return;
  Graph& graph = stored.front().graph();
  const Uses uses(graph);
  std::vector<Value> values(stored.begin(), stored.end());
  std::ranges::stable_sort(values, {}, [&](Value value) { return last_touch(uses, value.id()); });

  std::vector<Value> bucket;
  int64_t bytes = 0;
  for (const Value& value : values) {
    if (value.dtype() != DType::f32 || graph.values[value.id()].home == kAbsent) {
      fail("a reduction takes f32 values that are stored, and {} is not one", value.type());
    }
    bucket.push_back(value);
    if (bytes += value.type().bytes(); bytes < bucket_bytes && &value != &values.back()) continue;
    graph.append(op::StartReduction{}, std::exchange(bucket, {}), {});
    bytes = 0;
  }
  graph.append(op::FinishReductions{}, values, {});
}

std::vector<Node> detach_reductions(Graph& graph) {
  const auto first = std::find_if_not(graph.nodes.rbegin(), graph.nodes.rend(), is_reduction).base();
  std::vector<Node> reductions(std::make_move_iterator(first), std::make_move_iterator(graph.nodes.end()));
  graph.nodes.erase(first, graph.nodes.end());
  return reductions;
}

void place_reductions(Graph& graph, std::vector<Node> reductions) {
  if (reductions.empty()) return;
  const Uses uses(graph);
  int last_stage = Uses::kBeforeStart;
  for (int index = 0; index < uses.end; ++index) {
    if (graph.nodes[index].op.is<op::NextStage>()) last_stage = index;
  }
  // By the index of the node that each is or follows. Equal keys keep their order.
  std::multimap<int, Node> order;
  for (int index = 0; index < uses.end; ++index) order.emplace(index, std::move(graph.nodes[index]));
  for (Node& node : reductions) {
    int after = node.op.is<op::FinishReductions>() ? uses.end : last_stage;
    for (const ValueId id : node.inputs) after = std::max(after, last_touch(uses, id));
    order.emplace(after, std::move(node));
  }
  graph.nodes.clear();
  for (auto& [index, node] : order) graph.nodes.push_back(std::move(node));
}

}  // namespace whelp
