#pragma once

#include <utility>

#include "device/device.h"

namespace whelp::testing {

/// Another device, with limits or fusions that a test has changed.
class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(Device& inner) : claimed(inner.info()), taken(inner.fusions()), inner_(inner) {}

  [[nodiscard]] const DeviceInfo& info() const override { return claimed; }
  [[nodiscard]] int64_t available_bytes() const override { return inner_.available_bytes(); }
  [[nodiscard]] std::set<Fusion> fusions() const override { return taken; }
  std::unique_ptr<Buffer> allocate(int64_t bytes, std::byte fill) override { return inner_.allocate(bytes, fill); }
  std::unique_ptr<Buffer> allocate_on_host(int64_t bytes) override { return inner_.allocate_on_host(bytes); }
  void write(Address target, std::span<const std::byte> bytes) override { inner_.write(target, bytes); }
  std::unique_ptr<Readback> read(Address source, int64_t bytes) override { return inner_.read(source, bytes); }
  int64_t scratch_bytes(const Instruction& instruction) override { return inner_.scratch_bytes(instruction); }
  std::unique_ptr<Program> compile(std::vector<Instruction> instructions) override {
    return inner_.compile(std::move(instructions));
  }

  DeviceInfo claimed;
  std::set<Fusion> taken;

 private:
  Device& inner_;
};

}  // namespace whelp::testing
