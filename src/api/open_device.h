#pragma once

#include <memory>

#include "api/tuning_cache.h"
#include "device/device.h"
#include "whelp/options.h"

namespace whelp {

struct ChosenDevice {
  std::unique_ptr<Device> device;
  Precision precision;
  std::unique_ptr<TuningCache> cache;
};

/// Says what was chosen, if the device or the precision was "auto".
ChosenDevice open_device(const DeviceChoice& choice, const NoticeCallback& on_notice);

}  // namespace whelp
