#pragma once

#include "core/arithmetic.h"
#include "device/instruction.h"
#include "graph/memory_planner.h"

namespace whelp::cuda {

/// Lays out tensors in an instruction's scratch. Before it has any, that tells how much it needs.
class Scratch {
 public:
  explicit Scratch(const Instruction& call) : start_(call.scratch) {}

  Operand reserve(const TensorType& type) {
    const Address place{start_.buffer, start_.offset + bytes_};
    bytes_ += round_up(type.bytes(), kTensorAlignment);
    return {{type, type.bytes(), {place}}, true, true};
  }

  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  Address start_;
  int64_t bytes_ = 0;
};

}  // namespace whelp::cuda
