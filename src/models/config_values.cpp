#include "models/config_values.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"

namespace whelp {

using nlohmann::json;

void check_range(std::string_view name, int64_t value, int64_t most) {
  if (value < 1 || value > most) refuse("{} must be from 1 to {}, not {}", name, most, value);
}

void check_sizes(const nn::Sizes& sizes, int64_t most_heads) {
  check_range("the vocabulary", sizes.vocabulary, kMaxVocabulary);
  check_range("the context", sizes.context, kMaxContext);
  check_range("the number of layers", sizes.layers, kMaxLayers);
  check_range("the hidden size", sizes.width, kMaxWidth);
  check_range("the number of heads", sizes.heads, most_heads);
  if (!(sizes.dropout >= 0 && sizes.dropout < 1)) {
    refuse("dropout must be at least 0 and below 1, not {}", sizes.dropout);
  }
}

void check_epsilon(float epsilon) {
  if (!(epsilon > 0)) refuse("the norms' epsilon must be above 0, not {}", epsilon);
}

void check_multiple(const SettingValues& run, const std::string& whole, const std::string& part) {
  const auto size = std::get<int64_t>(run.at(whole));
  const auto count = std::get<int64_t>(run.at(part));
  if (size % count != 0) refuse("{} ({}) must be a multiple of {} ({})", whole, size, part, count);
}

int read_size(const json& file, const char* key, int64_t otherwise) {
  if (!file.contains(key)) return static_cast<int>(otherwise);
  const json& value = file[key];
  if (!value.is_number_integer() || value < 0 || value > std::numeric_limits<int>::max()) {
    refuse("{} cannot be {}", key, excerpt(value));
  }
  return value.get<int>();
}

float read_fraction(const json& file, const char* key, float otherwise) {
  if (!file.contains(key)) return otherwise;
  const json& value = file[key];
  if (!value.is_number() || value < 0 || value > 1) refuse("{} cannot be {}", key, excerpt(value));
  return value.get<float>();
}

double read_number(const json& file, const char* key, double otherwise) {
  if (!file.contains(key)) return otherwise;
  if (!file[key].is_number()) refuse("{} cannot be {}", key, excerpt(file[key]));
  return file[key].get<double>();
}

bool read_flag(const json& file, const char* key, bool otherwise) {
  if (!file.contains(key)) return otherwise;
  if (!file[key].is_boolean()) refuse("{} must be true or false, not {}", key, excerpt(file[key]));
  return file[key].get<bool>();
}

void expect_setting(const json& file, const char* key, const std::vector<json>& understood) {
  if (!file.contains(key) || std::ranges::find(understood, file[key]) != understood.end()) return;
  refuse("{} is {}, but whelp computes only with {}", key, excerpt(file[key]), excerpt(understood.front()));
}

void check_keys(const json& object, std::string_view what, std::initializer_list<std::string_view> required,
                std::initializer_list<std::string_view> optional) {
  if (!object.is_object()) refuse("{} cannot be {}", what, excerpt(object));
  for (const auto& item : object.items()) {
    if (std::ranges::count(required, item.key()) + std::ranges::count(optional, item.key()) > 0) continue;
    refuse("{} has the setting {}, which whelp does not know; remove it, unless the model needs it", what,
           quote(item.key()));
  }
  for (const std::string_view key : required) {
    if (!object.contains(key)) refuse("{} lacks the setting {}", what, key);
  }
}

double shortest(float value) { return json::parse(fmt::format("{}", value)).get<double>(); }

}  // namespace whelp
