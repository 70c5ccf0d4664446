#pragma once

#include <vector>

#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/simd/neurons.h"

namespace whelp::cpu {

/// A table of core/rotation.h, as the vector code reads it.
class TurnTable {
 public:
  TurnTable(std::vector<uint64_t> turns, Machine machine) : routines_(machine.neurons) {
    turns.resize(round_up(std::ssize(turns), kMostLanes));
    for (const uint64_t turn : turns) {
      high_.push_back(static_cast<uint32_t>(turn >> 32));
      low_.push_back(static_cast<uint32_t>(turn));
    }
  }

  /// The pairs begin at a multiple of kMostLanes, and `turns` has room for a multiple of as many.
  void at(int32_t position, Range pairs, Turns turns) const {
    routines_->turns_at(&high_[pairs.begin], &low_[pairs.begin], position, turns, pairs.size());
  }

 private:
  const NeuronRoutines* routines_;
  std::vector<uint32_t> high_, low_;
};

}  // namespace whelp::cpu
