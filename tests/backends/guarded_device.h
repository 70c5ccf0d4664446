#pragma once

#include <algorithm>
#include <utility>

#include "device/device.h"

namespace whelp::testing {

/// Puts guard bytes after every buffer of another device, and can withhold its fusions.
class GuardedDevice final : public Device {
 public:
  GuardedDevice(Device& inner, bool fuse) : inner_(inner), fuse_(fuse) {}

  [[nodiscard]] const DeviceInfo& info() const override { return inner_.info(); }
  [[nodiscard]] int64_t available_bytes() const override { return inner_.available_bytes(); }
  [[nodiscard]] std::set<Fusion> fusions() const override { return fuse_ ? inner_.fusions() : std::set<Fusion>{}; }

  std::unique_ptr<Buffer> allocate(int64_t bytes, std::byte fill) override {
    auto buffer = inner_.allocate(bytes + kGuardBytes, fill);
    guards_.push_back({buffer.get(), bytes});
    inner_.write(guards_.back(), guard_);
    return buffer;
  }
  void write(Address target, std::span<const std::byte> bytes) override { inner_.write(target, bytes); }
  std::unique_ptr<Readback> read(Address source, int64_t bytes) override { return inner_.read(source, bytes); }
  int64_t scratch_bytes(const Instruction& instruction) override { return inner_.scratch_bytes(instruction); }
  std::unique_ptr<Program> compile(std::vector<Instruction> instructions) override {
    return inner_.compile(std::move(instructions));
  }

  /// All the buffers must still exist.
  bool guards_are_intact() {
    return std::ranges::all_of(guards_,
                               [&](Address guard) { return inner_.read(guard, kGuardBytes)->wait() == guard_; });
  }

 private:
  static constexpr int64_t kGuardBytes = 64;

  Device& inner_;
  bool fuse_;
  /// NaN as f32 and as bf16, so that reading past an end shows too.
  std::vector<std::byte> guard_ = std::vector(kGuardBytes, std::byte{0xff});
  std::vector<Address> guards_;
};

}  // namespace whelp::testing
