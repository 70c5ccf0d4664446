#pragma once

#include <string_view>
#include <vector>

// The files of recipes/, which are built in.

namespace whelp {

std::vector<std::string_view> preset_names();
bool is_preset(std::string_view name);
/// Refuses an unknown name, listing the presets.
std::string_view preset_toml(std::string_view name);

}  // namespace whelp
