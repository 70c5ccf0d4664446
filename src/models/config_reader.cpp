#include "models/config_reader.h"

#include <fmt/ranges.h>

#include <limits>
#include <utility>

#include "core/error.h"
#include "io/json.h"
#include "models/config_values.h"
#include "nn/activations.h"

namespace whelp {

using nlohmann::json;

ConfigReader::ConfigReader(json file, SettingValues settings, NoticeCallback on_notice)
    : file_(std::move(file)), settings_(std::move(settings)), on_notice_(std::move(on_notice)) {}

template <typename T>
T ConfigReader::tie(const char* setting, T own) {
  if (*setting == '\0') return own;
  const auto given = settings_.find(setting);
  return std::get<T>(tied_[setting] = given != settings_.end() ? given->second : SettingValue(own));
}

int64_t ConfigReader::tied_size(const char* setting, int64_t own) { return tie(setting, own); }

int ConfigReader::size(const char* key, int64_t otherwise, const char* setting) {
  const auto value = tie<int64_t>(setting, read_size(file_, key, otherwise));
  write(key, value);
  return static_cast<int>(value);
}

int ConfigReader::optional_size(const char* key, int64_t otherwise, const char* setting) {
  if (file_.contains(key) && file_[key].is_null()) file_.erase(key);
  return size(key, otherwise, setting);
}

int ConfigReader::positive_size(const char* key, int64_t otherwise) {
  const int value = size(key, otherwise);
  check_range(key, value, std::numeric_limits<int>::max());
  return value;
}

float ConfigReader::fraction(const char* key, float otherwise, const char* setting) {
  const auto value = static_cast<float>(tie(setting, shortest(read_fraction(file_, key, otherwise))));
  write(key, shortest(value));
  return value;
}

double ConfigReader::number(const char* key, double otherwise) {
  const double value = read_number(file_, key, otherwise);
  write(key, value);
  return value;
}

bool ConfigReader::flag(const char* key, bool otherwise) {
  const bool value = read_flag(file_, key, otherwise);
  write(key, value);
  return value;
}

std::string ConfigReader::activation(const char* key, const char* otherwise) {
  const json name = file_.contains(key) ? file_[key] : json(otherwise);
  if (!name.is_string() || find_activation(name.get<std::string>()) == nullptr) {
    refuse("{} is {}, but whelp computes only with {}", key, excerpt(name), fmt::join(activation_names(), ", "));
  }
  write(key, name);
  return name.get<std::string>();
}

void ConfigReader::expect(const char* key, const std::vector<json>& understood) const {
  expect_setting(file_, key, understood);
}

const json& ConfigReader::take(const char* key) {
  if (file_.contains(key)) write(key, file_[key]);
  return member(file_, key);
}

void ConfigReader::write(const char* key, json value) {
  read_.insert(key);
  written_[key] = std::move(value);
}

}  // namespace whelp
