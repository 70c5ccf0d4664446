#pragma once

#include <memory>

#include "device/device.h"
#include "whelp/options.h"

namespace whelp {

struct ChosenDevice {
  std::unique_ptr<Device> device;
  DType precision = DType::f32;
};

/// Says what was chosen, if the device or the precision was "auto".
ChosenDevice open_device(const DeviceChoice& choice, const NoticeCallback& on_notice);

}  // namespace whelp
