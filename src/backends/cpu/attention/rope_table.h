#pragma once

#include <vector>

#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/simd/neurons.h"

namespace whelp::cpu {

/// A table of core/rotation.h, as the SIMD code reads it.
class RopeTable {
 public:
  RopeTable(std::vector<uint64_t> turns, Machine machine) : routines_(machine.neurons) {
    turns.resize(round_up(std::ssize(turns), kMostLanes));
    for (const uint64_t turn : turns) {
      high_.push_back(static_cast<uint32_t>(turn >> 32));
      low_.push_back(static_cast<uint32_t>(turn));
    }
  }

  /// The pairs begin at a multiple of kMostLanes, and `cos_sin` has room for a multiple of as many.
  void at(int32_t position, Range pairs, CosSin cos_sin) const {
    routines_->cos_sin_at(&high_[pairs.begin], &low_[pairs.begin], position, cos_sin, pairs.size());
  }

 private:
  const NeuronRoutines* routines_;
  std::vector<uint32_t> high_, low_;
};

}  // namespace whelp::cpu
