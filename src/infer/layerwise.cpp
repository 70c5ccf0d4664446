#include "infer/layerwise.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "graph/passes/trim.h"
#include "infer/reservation.h"

namespace whelp {
namespace {

std::string port_of(ValueId id) { return fmt::format("value {}", id); }

}  // namespace

Executable load_graph(Runtime& runtime, Graph graph, const StoredWeights& weights) {
  const Plan plan(runtime.device(), std::move(graph));
  reserve_or_refuse(runtime, {&plan, 1}, "");
  if (weights) load_weights(runtime, plan.graph.parameters, weights);
  return runtime.load(plan);
}

LayerwisePass::LayerwisePass(Device& device, const Graph& graph, const StoredWeights& weights, const TextSample& sample,
                             const std::function<void()>& poll)
    : device_(&device), graph_(&graph), weights_(&weights), sample_(&sample), poll_(&poll), uses_(graph) {}

void LayerwisePass::run_through(size_t node) {
  while (std::cmp_less_equal(next_node_, node)) run_layer();
}

Graph LayerwisePass::next_layer(int end) const {
  Graph layer = *graph_;
  layer.nodes.assign(graph_->nodes.begin() + next_node_, graph_->nodes.begin() + end);
  layer.outputs.clear();
  for (const auto& [id, tensors] : held_) {
    if (std::ranges::none_of(uses_.readers[id], [&](int reader) { return reader >= next_node_ && reader < end; }))
      continue;
    layer.values[id].origin = Origin::input;
    layer.inputs[port_of(id)] = id;
  }
  for (const Node& node : layer.nodes) {
    for (const ValueId id : node.outputs) {
      if (id != kAbsent && (watched_.contains(id) || uses_.last(id) >= end)) layer.outputs[port_of(id)] = id;
    }
  }
  trim(layer);
  use_inference_weights(layer, WeightForm::trained);
  return layer;
}

void LayerwisePass::run_layer() {
  const auto ends_layer = [&](ValueId id) { return id != kAbsent && graph_->values[id].is_checkpoint; };
  int end = next_node_ + 1;
  while (end < uses_.end && std::ranges::none_of(graph_->nodes[end - 1].outputs, ends_layer)) ++end;
  std::erase_if(held_, [&](const auto& value) { return uses_.last(value.first) < next_node_; });

  Graph layer = next_layer(end);
  const auto inputs = layer.inputs;
  const auto outputs = layer.outputs;
  Runtime runtime(*device_);
  Executable executable = load_graph(runtime, std::move(layer), *weights_);
  for (size_t index = 0; index < sample_->batches.size(); ++index) {
    (*poll_)();
    const Batch& batch = sample_->batches[index];
    write_text(executable, batch.tokens, batch.positions, batch.lengths);
    for (const auto& [name, id] : inputs) {
      if (held_.contains(id)) executable.write(name, held_.at(id)[index].bytes);
    }
    executable.run();
    for (const auto& [name, id] : outputs) held_[id].push_back(executable.read(name).wait());
  }
  next_node_ = end;
}

}  // namespace whelp
