#include "models/registry.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/json.h"
#include "models/defined_model.h"

namespace whelp {

// The build lists the folder in families.inc.
namespace family {
#define WHELP_LISTED(name) Family name();
#include "families.inc"
#undef WHELP_LISTED
}  // namespace family

std::span<const Family> families() {
  static const std::vector<Family> all{
#define WHELP_LISTED(name) family::name(),
#include "families.inc"
#undef WHELP_LISTED
  };
  return all;
}

const Family* find_family(std::string_view model_type) {
  const auto found = std::ranges::find(families(), model_type, &Family::model_type);
  return found == families().end() ? nullptr : &*found;
}

const Family& default_family() { return *std::ranges::find(families(), true, &Family::is_default); }

std::vector<std::string_view> architecture_names() {
  std::vector<std::string_view> names;
  for (const Family& one : families()) names.emplace_back(one.model_type);
  return names;
}

std::vector<FamilySetting> family_settings() {
  std::vector<FamilySetting> all;
  for (const Family& one : families()) {
    for (const FamilySetting& setting : one.settings) {
      if (std::ranges::count(all, setting.name, &FamilySetting::name) == 0) all.push_back(setting);
    }
  }
  return all;
}

Architecture read_architecture(const nlohmann::json& config, std::string_view source, const NoticeCallback& on_notice,
                               const std::shared_ptr<const Definition>& definition) {
  const nlohmann::json& type = member(config, "model_type");
  if (definition) return Architecture::read(defined_family(definition), config, source);
  if (is_defined_config(config)) refuse("{}: model_type is {}, {}", source, excerpt(type), kNeedsDefinition);
  const Family* known = type.is_string() ? find_family(type.get<std::string>()) : nullptr;
  if (known == nullptr) {
    const char* kind = member(config, "vision_config").is_object() ? ", which has a vision tower" : "";
    refuse(R"({}: model_type is {}{}, but whelp runs only the text models "{}")", source, excerpt(type), kind,
           fmt::join(architecture_names(), R"(", ")"));
  }
  return Architecture::read(*known, config, source, on_notice);
}

}  // namespace whelp
