#include "setting_flags.h"

#include <fmt/format.h>

#include <algorithm>

#include "spelling.h"

namespace whelp::app {
namespace {

std::string placeholder(SettingType type) {
  switch (type) {
    case SettingType::integer: return "N";
    case SettingType::number: return "X";
    case SettingType::text: return "TEXT";
    case SettingType::boolean: break;
  }
  return "";
}

SettingValue given_value(const Arguments& arguments, const std::string& flag, SettingType type) {
  switch (type) {
    case SettingType::integer: return arguments.integer(flag).value_or(0);
    case SettingType::number: return arguments.number(flag).value_or(0);
    case SettingType::text: return arguments.text(flag).value_or("");
    case SettingType::boolean: break;
  }
  return arguments.on(flag);
}

}  // namespace

std::vector<SettingInfo> settings_named(std::initializer_list<std::string_view> names) {
  std::vector<SettingInfo> settings = training_settings();
  std::erase_if(settings, [&](const SettingInfo& setting) { return std::ranges::count(names, setting.name) == 0; });
  return settings;
}

std::vector<Flag> with_setting_flags(std::vector<Flag> flags, std::span<const SettingInfo> settings) {
  for (const SettingInfo& setting : settings) {
    Flag flag{flag_name(setting.name), placeholder(setting.type), setting.help, setting.group};
    if (setting.type == SettingType::boolean && setting.default_value.ends_with("true")) {
      flag.help += fmt::format("; --{}=false turns it off", flag.name);
    }
    flags.push_back(std::move(flag));
  }
  return flags;
}

SettingValues given_settings(const Arguments& arguments, std::span<const SettingInfo> settings) {
  SettingValues values;
  for (const SettingInfo& setting : settings) {
    const std::string flag = flag_name(setting.name);
    if (arguments.text(flag)) values[flag] = given_value(arguments, flag, setting.type);
  }
  return values;
}

}  // namespace whelp::app
