#include "setting_flags.h"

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

std::vector<Flag> with_setting_flags(std::vector<Flag> flags, std::span<const SettingInfo> settings) {
  for (const SettingInfo& setting : settings) {
    flags.push_back({flag_name(setting.name), placeholder(setting.type), setting.help, setting.group});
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
