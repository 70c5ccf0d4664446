#include "device/host_device.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

#include "core/error.h"
#include "core/system.h"
#include "graph/memory_planner.h"

namespace whelp {
namespace {

class HostBuffer final : public Buffer {
 public:
  /// Without an owner, the memory is another's.
  explicit HostBuffer(void* data, std::shared_ptr<void> owner = {})
      : data_(static_cast<std::byte*>(data)), owner_(std::move(owner)) {}

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::byte* data_;
  std::shared_ptr<void> owner_;
};

std::shared_ptr<void> own(void* memory, int64_t bytes, void (*release)(void*)) {
  if (memory == nullptr) fail("out of memory: {} bytes could not be allocated", bytes);
  return {memory, release};
}

class HostProgram final : public Program {
 public:
  using Step = std::pair<HostDevice::Kernel, Instruction>;

  explicit HostProgram(std::vector<Step> steps) : steps_(std::move(steps)) {}

  void run() override {
    for (const auto& [kernel, instruction] : steps_) kernel.run(instruction);
  }

  std::vector<double> profile() override {
    std::vector<double> seconds;
    for (const auto& [kernel, instruction] : steps_) {
      const auto start = std::chrono::steady_clock::now();
      kernel.run(instruction);
      seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return seconds;
  }

 private:
  std::vector<Step> steps_;
};

}  // namespace

std::byte* host_pointer(Address address) {
  return address.buffer == nullptr ? nullptr : static_cast<HostBuffer*>(address.buffer)->data() + address.offset;
}

int64_t HostDevice::available_bytes() const { return available_host_memory() / 10 * 9; }

std::unique_ptr<Buffer> HostDevice::allocate(int64_t bytes, std::byte fill) {
  static constexpr std::align_val_t kAlignment{kTensorAlignment};
  const auto memory = own(operator new(bytes, kAlignment, std::nothrow), bytes,
                          [](void* allocated) { operator delete(allocated, kAlignment); });
  auto buffer = std::make_unique<HostBuffer>(memory.get(), memory);
  advise({buffer->data(), static_cast<size_t>(bytes)});
  std::fill_n(buffer->data(), bytes, fill);
  return buffer;
}

std::unique_ptr<Buffer> HostDevice::allocate_lazily(int64_t bytes) {
  // calloc takes a large buffer straight from the system, whose pages are zeros before anything touches them.
  size_t room = bytes + kTensorAlignment;
  void* start = std::calloc(room, 1);  // NOLINT(cppcoreguidelines-no-malloc)
  const auto memory = own(start, bytes, std::free);
  auto buffer = std::make_unique<HostBuffer>(std::align(kTensorAlignment, bytes, start, room), memory);
  advise({buffer->data(), static_cast<size_t>(bytes)});
  return buffer;
}

std::unique_ptr<Buffer> HostDevice::map(std::span<const std::byte> blocks) {
  if (reinterpret_cast<uintptr_t>(blocks.data()) % 2 != 0) return nullptr;
  return std::make_unique<HostBuffer>(const_cast<std::byte*>(blocks.data()));  // no operation writes blocks
}

void HostDevice::write(Address target, std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, host_pointer(target));
}

std::unique_ptr<Readback> HostDevice::read(Address source, int64_t bytes) {
  const std::byte* first = host_pointer(source);
  return std::make_unique<FinishedReadback>(std::vector(first, first + bytes));
}

std::unique_ptr<Buffer> HostDevice::wrap(void* memory, int64_t) { return std::make_unique<HostBuffer>(memory); }

void* HostDevice::pointer_to(Address address) { return host_pointer(address); }

int64_t HostDevice::scratch_bytes(const Instruction& instruction) { return prepare(instruction).scratch_bytes; }

std::unique_ptr<Program> HostDevice::compile(std::vector<Instruction> instructions) {
  std::vector<HostProgram::Step> steps;
  for (Instruction& instruction : instructions) {
    Kernel kernel = prepare(instruction);
    steps.emplace_back(std::move(kernel), std::move(instruction));
  }
  return std::make_unique<HostProgram>(std::move(steps));
}

}  // namespace whelp
