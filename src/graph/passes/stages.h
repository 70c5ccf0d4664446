#pragma once

#include <vector>

#include "graph/graph.h"

namespace whelp {

/// The nodes from `first` to before `end`; see op::NextStage.
struct Stage {
  int first = 0;
  int end = 0;
  bool repeats = false;
};

/// Takes the NextStage nodes out of a graph, and gives the stages that they marked. There is one at least.
std::vector<Stage> take_stages(Graph& graph);

}  // namespace whelp
