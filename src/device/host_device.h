#pragma once

#include <functional>

#include "device/device.h"

namespace whelp {

/// The common part of back ends that compute in the host's memory, on the calling thread and its helpers.
class HostDevice : public Device {
 public:
  struct Kernel {
    std::function<void(const Instruction&)> run;
    int64_t scratch_bytes = 0;
  };

  [[nodiscard]] int64_t available_bytes() const override;
  std::unique_ptr<Buffer> allocate(int64_t bytes, std::byte fill) override;
  std::unique_ptr<Buffer> allocate_lazily(int64_t bytes) override;
  std::unique_ptr<Buffer> map(std::span<const std::byte> blocks) override;
  void write(Address target, std::span<const std::byte> bytes) override;
  std::unique_ptr<Readback> read(Address source, int64_t bytes) override;
  int64_t scratch_bytes(const Instruction& instruction) override;
  std::unique_ptr<Program> compile(std::vector<Instruction> instructions) override;
  std::unique_ptr<Buffer> wrap(void* memory, int64_t bytes) override;
  void* pointer_to(Address address) override;

 protected:
  /// Sees the memory of each new buffer before anything has touched it.
  virtual void advise(std::span<std::byte>) {}
  /// It may look at the operands' types, but not at their addresses.
  virtual Kernel prepare(const Instruction& instruction) = 0;
};

/// Where an address of a HostDevice is; null for that of an absent operand.
std::byte* host_pointer(Address address);

/// Of a sequence in one of the cached forms of graph/ops/recurrent.h.
template <typename Cached>
op::SlotUse slot_use(const Instruction& call, int64_t sequence, int64_t length) {
  const auto integers = [&](int input) {
    return reinterpret_cast<const int32_t*>(host_pointer(call.inputs[input].address()));
  };
  return {integers(Cached::kPositions), integers(Cached::kSlots), sequence, length, call.inputs[Cached::kPool].rows()};
}

}  // namespace whelp
