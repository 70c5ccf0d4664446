#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "train/config/settings.h"

namespace whelp {

/// A setting, as settings.inc or a model family declares it.
struct Setting {
  struct Range {
    double low = 0;
    double high = 4096;
    bool open_low = false;
    bool open_high = false;
  };
  enum class OnResume : uint8_t { fixed, free };
  struct OptimizerDefault {
    std::string_view optimizer;
    /// If it differs from the setting's own.
    std::optional<SettingValue> value;
  };

  std::string_view name;
  std::string_view help;

  /// Of a number, or of the bytes of a text. settings_table.cpp names the usual ones, such as kCount and kFraction.
  Range range;
  /// If not empty, all the texts that it takes.
  std::vector<std::string_view> choices;
  /// Whether a resumed run may change it.
  OnResume on_resume = OnResume::fixed;
  /// If not empty, only these optimizers have it.
  std::vector<OptimizerDefault> optimizers;
  /// Gives its default, if that follows from other settings.
  SettingValue (*derived)(const Settings&) = nullptr;
  /// It decides what the model sees, so showing the data takes it too.
  bool shapes_data = false;
  /// More sentences for the reference page, in Markdown.
  std::string_view details;

  std::string_view group;
  std::function<SettingValue(const Settings&)> get;
  /// The value has been checked.
  std::function<void(Settings&, const SettingValue&)> set;
  SettingValue initial;

  [[nodiscard]] SettingType type() const { return static_cast<SettingType>(initial.index()); }
  /// False for the value of a setting that is not set, too.
  [[nodiscard]] bool accepts(const SettingValue& value) const;
};

std::span<const Setting> settings_table();
/// Null if there is none.
const Setting* find_setting(std::string_view name);

/// Gives each value its setting's own name and type. Refuses unknown names, other types and values out of range; the
/// message starts with `where`.
SettingValues check_settings(const SettingValues& values, std::string_view where = "");

/// For a message.
std::string describe(const SettingValue& value);

}  // namespace whelp
