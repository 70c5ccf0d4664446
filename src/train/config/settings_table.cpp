#include "train/config/settings_table.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <type_traits>

#include "core/error.h"
#include "core/mentions.h"
#include "data/data_options.h"
#include "io/messages.h"
#include "models/registry.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

using Range = Setting::Range;

constexpr Range kCount{1, kMaxSteps};
constexpr Range kCountOrOff{0, kMaxSteps};
constexpr Range kFraction{.low = 0, .high = 1, .open_high = true};
/// The device holds these in f32.
constexpr Range kMagnitude{0, 1e38};
constexpr Range kPositive{.low = 0, .high = 1e38, .open_low = true};

template <typename T, typename Owner>
Setting bound_to(T Owner::* field, Setting setting) {
  using Value = std::conditional_t<std::is_same_v<T, int>, int64_t, T>;
  setting.get = [field](const Settings& settings) { return SettingValue(Value{settings.*field}); };
  setting.set = [field](Settings& settings, const SettingValue& value) { settings.*field = std::get<Value>(value); };
  return setting;
}

/// The settings that model families declare, whose values are in Settings::family.
std::vector<Setting> family_rows() {
  std::vector<Setting> rows;
  for (const FamilySetting& own : family_settings()) {
    const std::string name(own.name);
    rows.push_back({.name = own.name,
                    .help = own.help,
                    .range = {own.low, own.high},
                    .choices = own.choices,
                    .details = own.details,
                    .group = own.group,
                    .get =
                        [name, initial = own.initial](const Settings& settings) {
                          return settings.family.contains(name) ? settings.family.at(name) : initial;
                        },
                    .set = [name](Settings& settings, const SettingValue& value) { settings.family[name] = value; }});
  }
  return rows;
}

std::vector<Setting> make_table() {
  using enum Setting::OnResume;
  std::vector<Setting> table;
  std::string_view group;
#define WHELP_GROUP(title) group = title;
#define WHELP_DEVICE_SETTING(field, text, ...) \
  table.emplace_back(bound_to(&Settings::field, {.name = #field, .help = text, __VA_ARGS__})).group = group;
#define WHELP_SETTING(type, field, initial, ...) WHELP_DEVICE_SETTING(field, __VA_ARGS__)
#include "train/config/settings.inc"

  std::vector<Setting> of_families = family_rows();
  // A family may declare one of the others again, to give it a meaning of its own.
  std::erase_if(of_families,
                [&](const Setting& own) { return std::ranges::count(table, own.name, &Setting::name) > 0; });
  const auto after_model = std::ranges::find_if(table, [&](const Setting& row) { return row.group != table[0].group; });
  table.insert(after_model, of_families.begin(), of_families.end());
  const Settings defaults;
  for (Setting& setting : table) setting.initial = setting.get(defaults);
  return table;
}

bool holds(const Range& range, double value) {
  return (range.open_low ? value > range.low : value >= range.low) &&
         (range.open_high ? value < range.high : value <= range.high);
}

/// Completes "must be ".
std::string expectation(const Setting& setting) {
  const Range& range = setting.range;
  switch (setting.type()) {
    case SettingType::boolean: return "true or false";
    case SettingType::integer:
      return range.high > 1e18 ? fmt::format("a whole number from {} up", range.low)
                               : fmt::format("a whole number from {} to {}", range.low, range.high);
    case SettingType::number:
      return fmt::format("a number {} {} and {} {}", range.open_low ? "above" : "of at least", range.low,
                         range.open_high ? "below" : "at most", range.high);
    case SettingType::text: break;
  }
  if (!setting.choices.empty()) return fmt::format("{}", fmt::join(setting.choices, " or "));
  return fmt::format("UTF-8 text of {} to {} bytes", range.low, range.high);
}

/// Widens an integer to a number. `val` is text, since it may be a path, but takes a number too.
SettingValue coerce(const Setting& setting, SettingValue value) {
  const bool is_val = setting.name == "val";
  if (const auto* integer = std::get_if<int64_t>(&value);
      integer && (is_val || setting.type() == SettingType::number)) {
    value = static_cast<double>(*integer);
  }
  if (const auto* number = std::get_if<double>(&value); number && is_val) value = fmt::to_string(*number);
  return value;
}

}  // namespace

bool Setting::accepts(const SettingValue& value) const {
  if (value.index() != initial.index()) return false;
  if (const auto* integer = std::get_if<int64_t>(&value)) return holds(range, static_cast<double>(*integer));
  if (const auto* number = std::get_if<double>(&value)) return holds(range, *number);
  if (const auto* text = std::get_if<std::string>(&value)) {
    const bool is_defined = name == "architecture" && text->starts_with(kDefinedPrefix);
    if (!choices.empty() && !is_defined) return std::ranges::count(choices, *text) > 0;
    return holds(range, static_cast<double>(text->size())) && !find_invalid_utf8(*text);
  }
  return true;
}

std::span<const Setting> settings_table() {
  static const std::vector<Setting> table = make_table();
  return table;
}

const Setting* find_setting(std::string_view name) {
  const auto found = std::ranges::find(settings_table(), name, &Setting::name);
  return found != settings_table().end() ? &*found : nullptr;
}

SettingValues check_settings(const SettingValues& values, std::string_view where) {
  SettingValues checked;
  for (const auto& [given_name, given_value] : values) {
    std::string name = given_name;
    std::ranges::replace(name, '-', '_');
    const Setting* setting = find_setting(name);
    if (setting == nullptr) {
      refuse("{}there is no setting {}; {} lists them", where, quote(given_name),
             command("train", {option("help", true)}));
    }
    const SettingValue value = coerce(*setting, given_value);
    if (!setting->accepts(value)) {
      refuse("{}{} must be {}, not {}", where, given_name, expectation(*setting), describe(value));
    }
    if (!checked.emplace(name, value).second) refuse("{}{} is set twice", where, name);
  }
  if (checked.contains("steps") && checked.contains("epochs")) refuse("{}set steps or epochs, not both", where);
  return checked;
}

std::string describe(const SettingValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return quote(*text);
  const std::string text = std::visit([](const auto& other) { return fmt::to_string(other); }, value);
  const bool looks_whole = text.find_first_not_of("-0123456789") == std::string::npos;
  return std::holds_alternative<double>(value) && looks_whole ? text + ".0" : text;
}

}  // namespace whelp
