#include "models/hyperparameters.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <tuple>
#include <type_traits>
#include <utility>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr size_t kLongestName = 64;
constexpr size_t kLongestText = 1024;
constexpr size_t kMostHyperparameters = 256;

json as_json(const std::string& name, const Hyperparameter& value) {
  if (const auto* number = std::get_if<double>(&value); number != nullptr && !std::isfinite(*number)) {
    refuse("the hyperparameter {} must be finite, not {}", quote(name), *number);
  }
  const auto* text = std::get_if<std::string>(&value);
  if (text != nullptr && text->size() > kLongestText) {
    refuse("the hyperparameter {} may have at most {} bytes, not {}", quote(name), kLongestText, text->size());
  }
  const auto convert = []<typename T>(const T& held) {
    if constexpr (std::is_same_v<T, std::monostate>) {
      return json();
    } else {
      return json(held);
    }
  };
  return std::visit(convert, value);
}

Hyperparameter as_hyperparameter(const std::string& name, const json& value) {
  if (value.is_null()) return {};
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number_float()) return value.get<double>();
  if (!value.is_number() || (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>()))) {
    refuse("the hyperparameter {} cannot be {}", quote(name), excerpt(value));
  }
  return value.get<int64_t>();
}

}  // namespace

json hyperparameters_of(const Definition& definition) {
  json all = json::object();
  for (const auto& [name, value] : definition.hyperparameters()) {
    if (name.empty() || name.size() > kLongestName) {
      refuse("a hyperparameter's name must have 1 to {} bytes, and cannot be {}", kLongestName, quote(name));
    }
    all[name] = as_json(name, value);
  }
  if (all.size() > kMostHyperparameters) {
    refuse("a definition may have at most {} hyperparameters, not {}", kMostHyperparameters, all.size());
  }
  try {
    std::ignore = all.dump();
  } catch (const json::type_error&) {
    refuse("the names and texts of hyperparameters must be UTF-8");
  }
  return all;
}

std::shared_ptr<const Definition> with_stored_hyperparameters(std::shared_ptr<const Definition> definition,
                                                              const json& stored) {
  if (stored.is_null()) return definition;
  if (!stored.is_object()) refuse("{} must be an object, not {}", kHyperparametersKey, excerpt(stored));

  json own = hyperparameters_of(*definition);
  Hyperparameters values;
  for (const auto& [name, value] : stored.items()) {
    if (!own.contains(name)) refuse("the model has the hyperparameter {}, and the definition does not", quote(name));
    values[name] = as_hyperparameter(name, value);
  }
  if (std::shared_ptr<const Definition> restored = definition->restored(values)) {
    definition = std::move(restored);
    own = hyperparameters_of(*definition);
  }
  for (const auto& [name, value] : stored.items()) {
    if (own[name] == value) continue;
    refuse("the hyperparameter {} is {} in the model, but {} in the definition", quote(name), excerpt(value),
           excerpt(own[name]));
  }
  return definition;
}

std::string describe_hyperparameters(const json& config) {
  const json& own = member(config, kHyperparametersKey);
  std::string text;
  for (const auto& [name, value] : own.items()) {
    std::string shown = value.is_string() ? value.get<std::string>() : value.dump();
    if (value.is_number_float()) shown = fmt::to_string(value.get<double>());  // 30.0 reads as 30
    text += fmt::format("{}{} = {}", text.empty() ? "" : ", ", name, shown);
  }
  return text;
}

}  // namespace whelp
