#pragma once

#include <span>

#include "commands.h"
#include "whelp/train.h"

namespace whelp::app {

/// Those of `flags`, and one for each setting.
std::vector<Flag> with_setting_flags(std::vector<Flag> flags, std::span<const SettingInfo> settings);
/// Those that were typed.
SettingValues given_settings(const Arguments& arguments, std::span<const SettingInfo> settings);

}  // namespace whelp::app
