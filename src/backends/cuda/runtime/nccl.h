#pragma once

#include <functional>
#include <memory>
#include <span>

#include "backends/cuda/runtime/resources.h"

namespace whelp::cuda {

/// All-reduces over the GPUs of several processes, on a stream of its own beside the one that computes.
///
/// Capturing its launches, and replaying them, are collective: every rank does so at the same point. A graph that holds
/// them must be destroyed before this is, or NCCL waits for ever.
class Nccl {
 public:
  /// As Device::link, for the selected device. If the library cannot be had, it throws before it calls `broadcast`.
  Nccl(int rank, int ranks, const std::function<void(std::span<std::byte>)>& broadcast);
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  ~Nccl();

  [[nodiscard]] Launch compile(const op::StartReduction&, const Instruction& call) const;
  [[nodiscard]] Launch compile(const op::FinishReductions&, const Instruction& call) const;

 private:
  struct Communicator;

  void warm_up() const;

  Stream stream_ = make_stream();
  Event forked_ = make_event(cudaEventDisableTiming);
  Event joined_ = make_event(cudaEventDisableTiming);
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace whelp::cuda
