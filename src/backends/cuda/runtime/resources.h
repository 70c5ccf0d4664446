#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "core/owner.h"
#include "device/instruction.h"

// Owners of what the CUDA runtime hands out.

namespace whelp::cuda {

/// Throws an Error that says what failed.
void check(cudaError_t status, const char* doing);

using Stream = Owner<cudaStream_t, cudaStreamDestroy>;
using Event = Owner<cudaEvent_t, cudaEventDestroy>;
using DeviceMemory = Owner<std::byte*, cudaFree>;
using PinnedMemory = Owner<std::byte*, cudaFreeHost>;

Stream make_stream();
Event make_event(unsigned flags);
DeviceMemory allocate_device(int64_t bytes);
PinnedMemory allocate_pinned(int64_t bytes);
double seconds_between(const Event& start, const Event& stop);
/// Later work in `later` comes after all that is now in `earlier`. In a capture, that is an edge of the graph.
void order_streams(cudaStream_t earlier, cudaStream_t later, const Event& event);

struct CudaBuffer final : Buffer {
  explicit CudaBuffer(int64_t bytes) : memory(allocate_device(bytes)), start(memory.get()) {}
  explicit CudaBuffer(PinnedMemory on_host) : pinned(std::move(on_host)), start(pinned.get()) {}
  /// Over another library's memory, which it does not own.
  explicit CudaBuffer(std::byte* foreign) : start(foreign) {}
  DeviceMemory memory;
  PinnedMemory pinned;
  std::byte* start;
};

/// Null for the address of an absent operand.
template <typename T = std::byte>
T* pointer(Address address) {
  if (address.buffer == nullptr) return nullptr;
  return reinterpret_cast<T*>(static_cast<CudaBuffer*>(address.buffer)->start + address.offset);
}
template <typename T = std::byte>
T* pointer(const Operand& operand) {
  return pointer<T>(operand.address());
}

/// Queues work on a stream. It is called while the stream is being captured, so its cost on the host is paid once.
using Launch = std::function<void(cudaStream_t)>;

/// One after another. Empty ones are left out.
Launch in_order(std::vector<Launch> launches);

/// A CUDA graph of what a launch queues.
class CudaGraph {
 public:
  CudaGraph(cudaStream_t stream, const Launch& launch);
  void replay(cudaStream_t stream) const;

 private:
  Owner<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

}  // namespace whelp::cuda
