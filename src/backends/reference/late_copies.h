#pragma once

#include <utility>
#include <vector>

#include "backends/reference/kernels.h"

namespace whelp::reference {

/// Offloading at its slowest: a copy is made only when it is awaited, and until then its target holds NaN. So a plan
/// that reuses the source or reads the target too early gives wrong results.
class LateCopies {
 public:
  void run(const op::StartOffload&, const Instruction& call) { start(call.inputs[0], call.inputs[1]); }
  void run(const op::StartReload&, const Instruction& call) { start(call.inputs[0], call.outputs[0]); }
  void run(const op::AwaitCopies&, const Instruction& call);

 private:
  void start(const Operand& source, const Operand& target);

  std::vector<std::pair<Operand, Operand>> started_;
};

}  // namespace whelp::reference
