#pragma once

#include <vector>

#include "backends/cuda/runtime/resources.h"
#include "device/device.h"

namespace whelp::cuda {

/// Copies between the host and the device, in a stream's order. Those of a step go through pinned blocks, so that the
/// host does not wait. Large ones are weights on their way to or from a file: a write waits for its turn in a ring of a
/// few blocks, and a read for its bytes.
class Transfers {
 public:
  struct Block {
    PinnedMemory memory;
    size_t capacity;
    Event copied;
  };

  explicit Transfers(cudaStream_t stream) : stream_(stream) {}

  void write(std::byte* target, std::span<const std::byte> bytes);
  std::unique_ptr<Readback> read(const std::byte* source, size_t bytes);

 private:
  std::shared_ptr<Block> idle_block(size_t bytes);
  /// Waits until its last copy is done.
  const Block& next_in_ring();
  void send(const Block& block, std::byte* target, size_t bytes);

  cudaStream_t stream_;
  std::vector<std::shared_ptr<Block>> blocks_;
  /// The oldest first.
  std::vector<Block> ring_;
};

}  // namespace whelp::cuda
