#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "train/config/settings.h"

namespace whelp {

/// The one declaration of a setting, from which its flag and its key in TOML come.
struct Setting {
  /// Of a number, or of the bytes of a text.
  struct Range {
    double low = 0;
    double high = 4096;
    bool open_low = false;
    bool open_high = false;
  };
  enum class OnResume : uint8_t { fixed, free };

  std::string_view name;
  /// In the order of SettingType.
  std::variant<bool Settings::*, int64_t Settings::*, double Settings::*, std::string Settings::*> field;
  std::string_view help;
  Range range;
  OnResume on_resume = OnResume::fixed;
  /// If not empty, all the texts that it takes.
  std::vector<std::string_view> choices;
  std::string_view group;

  [[nodiscard]] SettingType type() const { return static_cast<SettingType>(field.index()); }
  [[nodiscard]] SettingValue get(const Settings& settings) const;
  /// The value has been checked.
  void set(Settings& settings, const SettingValue& value) const;
};

std::span<const Setting> settings_table();

/// Gives each value its setting's own name and type. Refuses unknown names, other types and values out of range; the
/// message starts with `where`.
SettingValues check_settings(const SettingValues& values, std::string_view where = "");

/// The value of every setting that is set, but those of other optimizers and architectures.
SettingValues values_of(const Settings& settings);

/// For a message.
std::string describe(const SettingValue& value);

}  // namespace whelp
