#include "graph/passes/offload.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "graph/passes/checkpointing.h"
#include "graph/uses.h"

namespace whelp {
namespace {

/// The nodes between which a checkpoint waits.
struct Wait {
  ValueId checkpoint;
  int definition;
  int first_backward_reader;
};

/// Each lies within the one before it.
std::vector<Wait> nested_waits(const Graph& graph, int64_t blocks) {
  const Uses uses(graph);
  std::vector<Wait> waits;
  for (const ValueId id : checkpoints_of(graph)) {
    if (blocks-- == 0) break;
    const std::vector<int>& readers = uses.readers[id];
    const auto reader = std::ranges::find_if(readers, [&](int index) { return graph.nodes[index].backward; });
    if (reader == readers.end() || uses.is_result[id]) continue;
    if (waits.empty() ||
        (uses.definition[id] > waits.back().definition && *reader < waits.back().first_backward_reader)) {
      waits.push_back({id, uses.definition[id], *reader});
    }
  }
  return waits;
}

}  // namespace

void offload_checkpoints(Graph& graph, int64_t blocks) {
  const std::vector<Wait> waits = nested_waits(graph, blocks);
  // By the index of the node that they go before. A wait is for all copies, so it goes before the start of the next.
  std::map<int, std::vector<Node>> awaits;
  std::map<int, std::vector<Node>> starts;
  for (size_t i = 0; i + 1 < waits.size(); ++i) {
    const Wait& own = waits[i];
    const Wait& next = waits[i + 1];
    const TensorType type = graph.values[own.checkpoint].type;
    const ValueId on_host = graph.variable({Role::offloaded, fmt::format("checkpoint {}", i)}, type).id();
    const ValueId reloaded = graph.declare(type).id();
    for (Node& node : std::span(graph.nodes).subspan(own.first_backward_reader)) {
      std::ranges::replace(node.inputs, own.checkpoint, reloaded);
    }
    starts[own.definition + 1].push_back({op::StartOffload{}, {own.checkpoint, on_host}});
    awaits[next.definition + 1].push_back({op::AwaitCopies{}, {own.checkpoint}});
    starts[next.first_backward_reader].push_back({op::StartReload{}, {on_host}, {reloaded}, {kAbsent}, true});
    awaits[own.first_backward_reader].push_back({op::AwaitCopies{}, {reloaded}, {}, {}, true});
  }
  for (int index = 0; Node& node : std::exchange(graph.nodes, {})) {
    for (auto* inserted : {&awaits, &starts}) std::ranges::move((*inserted)[index], std::back_inserter(graph.nodes));
    graph.nodes.push_back(std::move(node));
    ++index;
  }
}

}  // namespace whelp
