#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "data/batches/batch.h"
#include "graph/uses.h"
#include "models/passes.h"
#include "weights/weights.h"

namespace whelp {

/// A little text, in batches of one sequence.
struct TextSample {
  PassShape shape;
  std::vector<Batch> batches;
};

/// Writes the graph's weights to the runtime unless `weights` is empty, and loads it. Refuses if it does not fit.
Executable load_graph(Runtime& runtime, Graph graph, const StoredWeights& weights);

/// A forward pass that takes all of a sample through one layer before the next. So the device holds only that layer's
/// weights, and the host what the layers hand on.
class LayerwisePass {
 public:
  /// The graph is as add_forward left it for the sample's shape. All arguments outlive this. `poll` is called before
  /// each batch, and may throw.
  LayerwisePass(Device& device, const Graph& graph, const StoredWeights& weights, const TextSample& sample,
                const std::function<void()>& poll);

  /// Has a value brought to the host, when its layer runs.
  void watch(ValueId id) { watched_.insert(id); }
  /// Runs on to the end of the layer that has this node.
  void run_through(size_t node);
  /// For each batch: an output of the graph, or a watched value that the latest layer reads.
  [[nodiscard]] const std::vector<HostTensor>& operator[](ValueId id) const { return held_.at(id); }

 private:
  /// The nodes up to `end` as a graph of their own.
  [[nodiscard]] Graph next_layer(int end) const;
  void run_layer();

  Device* device_;
  const Graph* graph_;
  const StoredWeights* weights_;
  const TextSample* sample_;
  const std::function<void()>* poll_;
  Uses uses_;
  std::set<ValueId> watched_;
  std::map<ValueId, std::vector<HostTensor>> held_;
  int next_node_ = 0;
};

}  // namespace whelp
