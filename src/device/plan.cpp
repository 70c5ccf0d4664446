#include "device/plan.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "core/arithmetic.h"
#include "graph/passes/aliasing.h"
#include "graph/passes/checkpointing.h"
#include "graph/passes/offload.h"
#include "graph/passes/pieces.h"
#include "graph/passes/reductions.h"
#include "graph/passes/views.h"
#include "graph/uses.h"

namespace whelp {

using Region = Plan::Place::Region;

Plan::Plan(Device& device, Graph source, const PlanOptions& options)
    : graph(std::move(source)), limits{device.info().max_buffer_bytes, options.isolate} {
  std::vector<Node> reductions = detach_reductions(graph);
  prune(graph);
  fuse(graph, device.fusions());
  blocks = std::max<int64_t>(std::ssize(checkpoints_of(graph)) - 1, 0);
  recompute_blocks(graph, options.checkpointing.blocks);
  if (options.checkpointing.offloads) offload_checkpoints(graph, std::min(options.checkpointing.blocks, blocks));
  place_reductions(graph, std::move(reductions));
  make_views(graph, device.info().max_tensor_bytes);
  stages = take_stages(graph);

  const Uses uses(graph);
  const std::vector<ValueId> owners = find_owners(graph, uses);
  const std::vector<int64_t> piece_bytes = piece_bytes_of(graph, device.info().max_tensor_bytes);
  const auto pieces_of = [&](ValueId id) { return cut_into_pieces(graph.values[id].type.bytes(), piece_bytes[id]); };
  value_places.resize(graph.values.size());
  for (const auto& [name, id] : graph.variables) {
    // A step's plans are all compiled before any runs, and each step writes its gradients afresh.
    value_places[id] = {Region::variable, id, piece_bytes[id], name.role == Role::gradient};
  }

  std::vector<int64_t> exchanged;
  for (const auto* named : {&graph.inputs, &graph.outputs}) {
    for (const auto& [name, id] : *named) {
      Place& place = value_places[owners[id]];
      if (place.region != Region::nowhere) continue;
      place = {Region::exchange, static_cast<int>(exchanged.size()), piece_bytes[id]};
      std::ranges::copy(pieces_of(id), std::back_inserter(exchanged));
    }
  }

  std::vector<int> last_uses(graph.values.size());
  for (ValueId id = 0; id < std::ssize(owners); ++id) {
    last_uses[owners[id]] = std::max(last_uses[owners[id]], uses.last(id));
  }
  std::vector<Lifetime> lifetimes;
  const auto reserve = [&](const std::vector<int64_t>& pieces, int first, int last) {
    for (const Stage& stage : stages) {
      // What enters a stage that repeats is needed again when it does.
      if (stage.repeats && first < stage.first && last >= stage.first) last = std::max(last, stage.end - 1);
    }
    const Place place{Region::workspace, static_cast<int>(lifetimes.size()), pieces.front(), true};
    for (const int64_t bytes : pieces) lifetimes.push_back({bytes, first, last});
    return place;
  };
  for (int index = 0; index < uses.end; ++index) {
    for (const ValueId id : graph.nodes[index].reads()) value_places[id] = value_places[graph.base_of(id)];
    for (const ValueId id : graph.nodes[index].outputs) {
      if (id == kAbsent) continue;
      Place& place = value_places[owners[id]];
      if (place.region == Region::nowhere) place = reserve(pieces_of(id), index, last_uses[owners[id]]);
      value_places[id] = place;
    }
    const int64_t scratch = device.scratch_bytes(instruction(index));
    scratch_places.push_back(scratch > 0 ? reserve({scratch}, index, index) : Place{});
  }
  exchange = pack_memory(exchanged, limits);
  workspace = plan_memory(lifetimes, limits);
}

DeviceTensor Plan::tensor(ValueId id) const {
  const TensorType& type = graph.values[id].type;
  const int64_t piece_bytes = value_places[id].piece_bytes;
  return {type, piece_bytes, std::vector<Address>(ceil_div(type.bytes(), piece_bytes))};
}

Instruction Plan::instruction(size_t node_index) const {
  const auto operand = [&](ValueId id, bool accumulate) {
    if (id == kAbsent) return Operand{};
    return Operand{tensor(id), true, value_places[id].is_transient, accumulate};
  };
  const Node& node = graph.nodes[node_index];
  Instruction result{.op = node.op};
  for (const ValueId id : node.inputs) result.inputs.push_back(operand(id, false));
  for (size_t slot = 0; slot < node.outputs.size(); ++slot) {
    result.outputs.push_back(operand(node.outputs[slot], node.addends[slot] != kAbsent));
  }
  return result;
}

std::vector<int64_t> shared_workspace_bytes(std::span<const Plan> plans) {
  std::vector<int64_t> sizes;
  for (const Plan& plan : plans) {
    const std::vector<int64_t>& own = plan.workspace.buffer_bytes;
    sizes.resize(std::max(sizes.size(), own.size()));
    for (size_t i = 0; i < own.size(); ++i) sizes[i] = std::max(sizes[i], own[i]);
  }
  return sizes;
}

MemoryNeed::MemoryNeed(std::span<const Plan> plans) {
  std::set<VariableName> counted;
  for (const Plan& plan : plans) {
    for (const auto& [name, id] : plan.graph.variables) {
      if (plan.graph.stacks.contains(id) || !counted.insert(name).second) continue;
      variable_bytes[name.role] += round_up(plan.graph.values[id].type.bytes(), kTensorAlignment);
    }
    working_bytes += plan.exchange.total_bytes();
  }
  for (const int64_t bytes : shared_workspace_bytes(plans)) working_bytes += bytes;
}

int64_t MemoryNeed::total_bytes() const {
  int64_t total = working_bytes;
  for (const auto& [role, bytes] : variable_bytes) total += role == Role::offloaded ? 0 : bytes;
  return total;
}

}  // namespace whelp
