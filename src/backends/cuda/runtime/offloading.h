#pragma once

#include "backends/cuda/runtime/resources.h"

namespace whelp::cuda {

/// Copies to and from pinned memory, on a stream of its own beside the one that computes. In a program's graph they are
/// a branch, which an AwaitCopies must join before the program ends.
class Offloading {
 public:
  [[nodiscard]] Launch compile(const op::StartOffload&, const Instruction& call) const;
  [[nodiscard]] Launch compile(const op::StartReload&, const Instruction& call) const;
  [[nodiscard]] Launch compile(const op::AwaitCopies&, const Instruction&) const;

 private:
  [[nodiscard]] Launch start_copy(const Operand& source, const Operand& target, cudaMemcpyKind direction) const;

  Stream stream_ = make_stream();
  Event forked_ = make_event(cudaEventDisableTiming);
  Event joined_ = make_event(cudaEventDisableTiming);
};

}  // namespace whelp::cuda
