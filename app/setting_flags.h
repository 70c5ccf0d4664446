#pragma once

#include <initializer_list>
#include <span>
#include <string_view>

#include "commands.h"
#include "whelp/settings.h"

namespace whelp::app {

/// Those training settings, for a command that has them too.
std::vector<SettingInfo> settings_named(std::initializer_list<std::string_view> names);

/// Those of `flags`, and one for each setting.
std::vector<Flag> with_setting_flags(std::vector<Flag> flags, std::span<const SettingInfo> settings);
/// Those that were typed.
SettingValues given_settings(const Arguments& arguments, std::span<const SettingInfo> settings);

}  // namespace whelp::app
