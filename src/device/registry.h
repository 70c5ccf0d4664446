#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "device/device.h"

namespace whelp {

struct BackendStatus {
  std::string name;
  std::vector<DeviceInfo> devices;
  /// Why there are none.
  std::string problem;
};

/// Loads every back end, fastest first, and says what each found.
std::vector<BackendStatus> survey_backends();

/// Opens "auto", or a back end with an optional index, as in "cuda:1". "auto" takes the first back end that has a
/// device that opens, is not slow, and has the precision.
std::unique_ptr<Device> open_device(std::string_view name, const DeviceOptions& options = {},
                                    std::string_view precision = "auto");

/// All that a device offers, starting with what "auto" means.
std::vector<Precision> precisions_of(const DeviceInfo& device);

/// What "auto" or a name such as "bf16" means on a device.
Precision choose_precision(const DeviceInfo& device, std::string_view name);

}  // namespace whelp
