#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace whelp {

enum class SettingType : uint8_t { boolean, integer, number, text };

/// An integer serves as a number too.
using SettingValue = std::variant<bool, int64_t, double, std::string>;
/// By name, in which `-` and `_` are alike.
using SettingValues = std::map<std::string, SettingValue>;

/// One setting of a run: a key of TrainOptions::settings and of TOML files, and a flag of `whelp train`.
struct SettingInfo {
  std::string name;
  SettingType type = SettingType::text;
  std::string group;
  /// One line, with the choices and the default.
  std::string help;

  /// The same without those, and any further sentences.
  std::string description;
  /// As in "1 to 256".
  std::string accepted_values;
  /// In words, since it may be the preset's or the optimizer's. Empty if there is none, or if the description tells.
  std::string default_value;
  bool may_change_on_resume = false;
};

std::vector<SettingInfo> training_settings();

}  // namespace whelp
