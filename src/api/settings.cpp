#include "whelp/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "train/config/optimizer_settings.h"
#include "train/config/settings_file.h"
#include "train/config/settings_table.h"

namespace whelp {
namespace {

constexpr std::string_view kFromPreset = "the preset's";

/// What the presets of the default optimizer set.
struct Presets {
  Presets() {
    for (const std::string_view name : preset_names()) {
      if (SettingValues own = read_preset(name).values; !own.contains("optimizer")) all.push_back(std::move(own));
    }
    for (const SettingValues& own : all) merged.insert(own.begin(), own.end());
  }

  [[nodiscard]] bool all_set(const std::string& setting) const {
    return std::ranges::all_of(all, [&](const SettingValues& own) { return own.contains(setting); });
  }

  std::vector<SettingValues> all;
  SettingValues merged;
};

std::string as_text(const SettingValue& value) {
  return std::visit([](const auto& held) { return fmt::to_string(held); }, value);
}

/// As in "adamw, lamb: 0.1; sgd: 0".
std::string optimizers_defaults(const Setting& setting, const Presets& presets) {
  using Group = std::pair<std::string, std::string>;  // a default, and the optimizers that have it
  std::vector<Group> groups;
  for (const auto& [optimizer, own] : setting.optimizers) {
    const bool is_presets = preset_for(optimizer_choice(optimizer), presets.merged).contains(std::string(setting.name));
    const std::string value = is_presets ? std::string(kFromPreset) : as_text(own.value_or(setting.initial));
    if (const auto group = std::ranges::find(groups, value, &Group::first); group != groups.end()) {
      group->second += fmt::format(", {}", optimizer);
    } else {
      groups.emplace_back(value, optimizer);
    }
  }
  std::string text;
  for (const auto& [value, names] : groups) text += fmt::format("{}{}: {}", text.empty() ? "" : "; ", names, value);
  return text;
}

std::string default_value(const Setting& setting, const Presets& presets) {
  if (!setting.optimizers.empty()) return optimizers_defaults(setting, presets);
  const std::string name(setting.name);
  std::string own = setting.derived == nullptr && setting.accepts(setting.initial) ? as_text(setting.initial) : "";
  if (!presets.merged.contains(name)) return own;
  if (presets.all_set(name)) return std::string(kFromPreset);
  return fmt::format("{}, {}", kFromPreset, own.empty() ? "if any" : "or " + own);
}

/// Empty for a switch, and for a text that is free.
std::string accepted_values(const Setting& setting) {
  if (setting.type() == SettingType::boolean) return "";
  if (setting.type() == SettingType::text) return fmt::to_string(fmt::join(setting.choices, ", "));
  const auto [low, high, open_low, open_high] = setting.range;
  // The limits from here on only keep sums from overflowing.
  if (high >= kMaxSteps) return fmt::format("{} {}", open_low ? "above" : "from", low);
  return fmt::format("{}{} to {}{}", open_low ? "above " : "", low, open_high ? "below " : "", high);
}

SettingInfo describe_setting(const Setting& setting, const Presets& presets) {
  std::string help(setting.help);
  if (setting.name == "model") help += fmt::format(": {}", fmt::join(preset_names(), ", "));
  SettingInfo info{.name = std::string(setting.name),
                   .type = setting.type(),
                   .group = std::string(setting.group),
                   .help = help,
                   .description = fmt::format("{}.{}{}", help, setting.details.empty() ? "" : " ", setting.details),
                   .accepted_values = accepted_values(setting),
                   .default_value = default_value(setting, presets),
                   .may_change_on_resume = setting.on_resume == Setting::OnResume::free};
  if (info.type == SettingType::text && !info.accepted_values.empty()) info.help += ": " + info.accepted_values;
  const std::string& value = info.default_value;
  const bool goes_without_saying = value.empty() || value == "0" || value == "false" || value.starts_with(kFromPreset);
  if (!goes_without_saying) info.help += fmt::format(" [{}]", value);
  return info;
}

std::vector<SettingInfo> describe_settings() {
  const Presets presets;
  std::vector<SettingInfo> infos;
  for (const Setting& setting : settings_table()) infos.push_back(describe_setting(setting, presets));
  return infos;
}

}  // namespace

std::vector<SettingInfo> training_settings() {
  static const std::vector<SettingInfo> infos = describe_settings();
  return infos;
}

}  // namespace whelp
