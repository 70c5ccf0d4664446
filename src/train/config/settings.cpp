#include "train/config/settings.h"

#include <charconv>

#include "models/registry.h"
#include "train/config/presets.h"

namespace whelp {

std::string default_architecture() { return default_family().model_type; }

bool Settings::has_base() const { return !model.empty() && !is_preset(model); }

SettingValues overlay(SettingValues under, const SettingValues& over) {
  if (over.contains("steps")) under.erase("epochs");
  if (over.contains("epochs")) under.erase("steps");
  for (const auto& [name, value] : over) under[name] = value;
  return under;
}

std::string architecture_in(const SettingValues& values) {
  const auto named = values.find("architecture");
  return named != values.end() ? std::get<std::string>(named->second) : Settings{}.architecture;
}

std::optional<double> validation_share(std::string_view val) {
  double share = 0;
  const auto [end, error] = std::from_chars(val.data(), val.data() + val.size(), share);
  if (error != std::errc{} || end != val.data() + val.size()) return std::nullopt;
  return share;
}

}  // namespace whelp
