#pragma once

#include <vector>

#include "commands.h"
#include "whelp/options.h"

namespace whelp::app {

/// A command's own flags, followed by --device, --precision, --threads, --deterministic and --portable.
std::vector<Flag> with_device_flags(std::vector<Flag> flags);
DeviceChoice device_choice(const Arguments& arguments);

}  // namespace whelp::app
