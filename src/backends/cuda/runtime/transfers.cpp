#include "backends/cuda/runtime/transfers.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "core/tasks.h"

namespace whelp::cuda {
namespace {

constexpr size_t kSmallestBlock = 4096;
constexpr size_t kLargestBlock = size_t{1} << 20;
constexpr size_t kRingBlocks = 3;
constexpr size_t kRingBlockBytes = size_t{16} << 20;

class PinnedReadback final : public Readback {
 public:
  PinnedReadback(std::shared_ptr<Transfers::Block> block, size_t bytes) : block_(std::move(block)), bytes_(bytes) {}

  std::vector<std::byte> wait() override {
    check(cudaEventSynchronize(block_->copied.get()), "running a program");
    return {block_->memory.get(), block_->memory.get() + bytes_};
  }

 private:
  std::shared_ptr<Transfers::Block> block_;
  size_t bytes_;
};

bool has_happened(const Event& event) {
  const cudaError_t status = cudaEventQuery(event.get());
  if (status != cudaErrorNotReady) check(status, "running a program");
  return status == cudaSuccess;
}

Transfers::Block make_block(size_t capacity) {
  return {allocate_pinned(static_cast<int64_t>(capacity)), capacity, make_event(cudaEventDisableTiming)};
}

/// One core copies at a fraction of the link's speed, and more slowly still out of a file that was only just mapped.
void copy_on_several_cores(std::span<const std::byte> bytes, std::byte* target) {
  constexpr size_t kBytesPerThread = size_t{2} << 20;
  const size_t threads = (bytes.size() + kBytesPerThread - 1) / kBytesPerThread;
  run_tasks(threads, static_cast<int>(threads), [&](size_t index) {
    const size_t first = index * kBytesPerThread;
    std::memcpy(target + first, bytes.data() + first, std::min(kBytesPerThread, bytes.size() - first));
  });
}

}  // namespace

std::shared_ptr<Transfers::Block> Transfers::idle_block(size_t bytes) {
  const size_t capacity = std::bit_ceil(std::max(bytes, kSmallestBlock));
  const auto idle = std::ranges::find_if(blocks_, [&](const std::shared_ptr<Block>& block) {
    return block->capacity == capacity && block.use_count() == 1 && has_happened(block->copied);
  });
  if (idle == blocks_.end()) return blocks_.emplace_back(std::make_shared<Block>(make_block(capacity)));
  // With the oldest first, a search seldom asks about more than one.
  std::rotate(idle, idle + 1, blocks_.end());
  return blocks_.back();
}

const Transfers::Block& Transfers::next_in_ring() {
  if (ring_.size() < kRingBlocks) return ring_.emplace_back(make_block(kRingBlockBytes));
  std::ranges::rotate(ring_, ring_.begin() + 1);
  check(cudaEventSynchronize(ring_.back().copied.get()), "copying to the device");
  return ring_.back();
}

void Transfers::send(const Block& block, std::byte* target, size_t bytes) {
  constexpr const char* kDoing = "copying to the device";
  check(cudaMemcpyAsync(target, block.memory.get(), bytes, cudaMemcpyHostToDevice, stream_), kDoing);
  check(cudaEventRecord(block.copied.get(), stream_), kDoing);
}

void Transfers::write(std::byte* target, std::span<const std::byte> bytes) {
  if (bytes.size() <= kLargestBlock) {
    const std::shared_ptr<Block> block = idle_block(bytes.size());
    std::ranges::copy(bytes, block->memory.get());
    send(*block, target, bytes.size());
    return;
  }
  for (size_t first = 0; first < bytes.size(); first += kRingBlockBytes) {
    const std::span part = bytes.subspan(first, std::min(kRingBlockBytes, bytes.size() - first));
    const Block& block = next_in_ring();
    copy_on_several_cores(part, block.memory.get());
    send(block, target + first, part.size());
  }
}

std::unique_ptr<Readback> Transfers::read(const std::byte* source, size_t bytes) {
  constexpr const char* kDoing = "copying from the device";
  if (bytes > kLargestBlock) {
    std::vector<std::byte> result(bytes);
    check(cudaMemcpyAsync(result.data(), source, bytes, cudaMemcpyDeviceToHost, stream_), kDoing);
    check(cudaStreamSynchronize(stream_), kDoing);
    return std::make_unique<FinishedReadback>(std::move(result));
  }
  std::shared_ptr<Block> block = idle_block(bytes);
  check(cudaMemcpyAsync(block->memory.get(), source, bytes, cudaMemcpyDeviceToHost, stream_), kDoing);
  check(cudaEventRecord(block->copied.get(), stream_), kDoing);
  return std::make_unique<PinnedReadback>(std::move(block), bytes);
}

}  // namespace whelp::cuda
