#pragma once

#include <utility>
#include <vector>

#include "backends/reference/kernels.h"

namespace whelp::reference {

/// Stands in for other ranks that hold the very same tensors, so that a plan's reductions can be checked in one
/// process. Between start and finish a tensor holds NaN, which spoils a node that reads it and shows one that writes
/// it.
class MirroredRanks {
 public:
  explicit MirroredRanks(int ranks = 1) : ranks_(ranks) {}

  void run(const op::StartReduction&, const Instruction& call);
  void run(const op::FinishReductions&, const Instruction& call);

 private:
  int ranks_;
  std::vector<std::pair<Operand, Array>> sums_;
};

}  // namespace whelp::reference
