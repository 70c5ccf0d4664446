#pragma once

#include <limits>
#include <map>
#include <span>
#include <vector>

#include "device/device.h"
#include "graph/graph.h"
#include "graph/memory_planner.h"
#include "graph/passes/stages.h"

namespace whelp {

/// Gradient checkpointing; see graph/passes/checkpointing.h and graph/passes/offload.h.
struct GradientCheckpointing {
  static constexpr int64_t kAllBlocks = std::numeric_limits<int64_t>::max();

  /// So many of the first blocks keep only their input for the backward pass.
  int64_t blocks = 0;
  /// Those inputs wait in the host's memory.
  bool offloads = false;
};

struct PlanOptions {
  GradientCheckpointing checkpointing;
  /// See LayoutLimits.
  bool isolate = false;
};

/// A graph made ready for one device: fused, and with a place for every value. Making it allocates nothing there.
struct Plan {
  /// Where a value or a node's scratch is.
  struct Place {
    enum class Region : uint8_t { nowhere, variable, exchange, workspace };
    Region region = Region::nowhere;
    /// The variable's value, or the index of the first piece among the region's placements.
    int index = 0;
    int64_t piece_bytes = 0;
    /// See Operand::transient.
    bool is_transient = false;
  };

  Plan(Device& device, Graph source, const PlanOptions& options = {});

  /// These two have no addresses yet.
  [[nodiscard]] DeviceTensor tensor(ValueId id) const;
  [[nodiscard]] Instruction instruction(size_t node_index) const;

  Graph graph;
  std::vector<Stage> stages;
  /// How many the graph has that could be recomputed.
  int64_t blocks = 0;
  LayoutLimits limits;
  std::vector<Place> value_places;
  std::vector<Place> scratch_places;
  /// The inputs and outputs, in memory of their own.
  Layout exchange;
  /// All that is dead between runs, in memory that plans share.
  Layout workspace;
};

/// The sizes of the buffers of a workspace in which each of the plans can run.
std::vector<int64_t> shared_workspace_bytes(std::span<const Plan> plans);

/// The device memory that some plans take in a runtime that reserves them together.
struct MemoryNeed {
  explicit MemoryNeed(std::span<const Plan> plans);

  /// Without what is offloaded.
  [[nodiscard]] int64_t total_bytes() const;

  std::map<Role, int64_t> variable_bytes;
  /// Activations, scratch, inputs and outputs.
  int64_t working_bytes = 0;
};

}  // namespace whelp
