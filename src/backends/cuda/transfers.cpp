#include "backends/cuda/transfers.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace whelp::cuda {
namespace {

constexpr size_t kSmallestBlock = 4096;
constexpr size_t kLargestBlock = size_t{1} << 20;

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

}  // namespace

std::shared_ptr<Transfers::Block> Transfers::idle_block(size_t bytes) {
  const size_t capacity = std::bit_ceil(std::max(bytes, kSmallestBlock));
  const auto idle = std::ranges::find_if(blocks_, [&](const std::shared_ptr<Block>& block) {
    return block->capacity == capacity && block.use_count() == 1 && has_happened(block->copied);
  });
  if (idle == blocks_.end()) {
    return blocks_.emplace_back(std::make_shared<Block>(
        Block{allocate_pinned(static_cast<int64_t>(capacity)), capacity, make_event(cudaEventDisableTiming)}));
  }
  // With the oldest first, a search seldom asks about more than one.
  std::rotate(idle, idle + 1, blocks_.end());
  return blocks_.back();
}

void Transfers::write(std::byte* target, std::span<const std::byte> bytes) {
  constexpr const char* kDoing = "copying to the device";
  if (bytes.size() > kLargestBlock) {
    check(cudaMemcpyAsync(target, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream_), kDoing);
    check(cudaStreamSynchronize(stream_), kDoing);
    return;
  }
  const std::shared_ptr<Block> block = idle_block(bytes.size());
  std::ranges::copy(bytes, block->memory.get());
  check(cudaMemcpyAsync(target, block->memory.get(), bytes.size(), cudaMemcpyHostToDevice, stream_), kDoing);
  check(cudaEventRecord(block->copied.get(), stream_), kDoing);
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
