#include "device/host_device.h"

#include <algorithm>
#include <chrono>
#include <new>
#include <utility>

#include "core/error.h"
#include "core/system.h"
#include "graph/memory_planner.h"

namespace whelp {
namespace {

class HostBuffer final : public Buffer {
 public:
  explicit HostBuffer(int64_t bytes) : data_(static_cast<std::byte*>(operator new(bytes, kAlignment, std::nothrow))) {
    if (data_ == nullptr) fail("out of memory: {} bytes could not be allocated", bytes);
  }
  /// Over another library's memory.
  explicit HostBuffer(std::byte* foreign) : data_(foreign), is_owner_(false) {}
  ~HostBuffer() override {
    if (is_owner_) operator delete(data_, kAlignment);
  }

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{kTensorAlignment};
  std::byte* data_;
  bool is_owner_ = true;
};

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
  auto buffer = std::make_unique<HostBuffer>(bytes);
  advise({buffer->data(), static_cast<size_t>(bytes)});
  std::fill_n(buffer->data(), bytes, fill);
  return buffer;
}

void HostDevice::write(Address target, std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, host_pointer(target));
}

std::unique_ptr<Readback> HostDevice::read(Address source, int64_t bytes) {
  const std::byte* first = host_pointer(source);
  return std::make_unique<FinishedReadback>(std::vector(first, first + bytes));
}

std::unique_ptr<Buffer> HostDevice::wrap(void* memory, int64_t) {
  return std::make_unique<HostBuffer>(static_cast<std::byte*>(memory));
}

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
