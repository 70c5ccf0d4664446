#pragma once

#include <algorithm>

#include "support/forwarding_device.h"

namespace whelp::testing {

/// Puts guard bytes after every buffer of another device.
class GuardedDevice final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  std::unique_ptr<Buffer> allocate(int64_t bytes, std::byte fill) override {
    auto buffer = ForwardingDevice::allocate(bytes + kGuardBytes, fill);
    guards_.push_back({buffer.get(), bytes});
    write(guards_.back(), guard_);
    return buffer;
  }

  /// All the buffers must still exist.
  bool guards_are_intact() {
    return std::ranges::all_of(guards_, [&](Address guard) { return read(guard, kGuardBytes)->wait() == guard_; });
  }

 private:
  static constexpr int64_t kGuardBytes = 64;

  /// NaN as f32 and as bf16, so that reading past an end shows too.
  std::vector<std::byte> guard_ = std::vector(kGuardBytes, std::byte{0xff});
  std::vector<Address> guards_;
};

}  // namespace whelp::testing
