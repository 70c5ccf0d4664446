#include "models/registry.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/defined_model.h"
#include "models/gguf_keys.h"

namespace whelp {

// The build lists the folder in families.inc.
namespace family {
#define WHELP_LISTED(name) Family name();
#include "families.inc"
#undef WHELP_LISTED
}  // namespace family

namespace {

/// Those of multimodal checkpoints too.
std::set<std::string_view> model_types() {
  std::set<std::string_view> types;
  for (const Family& one : families()) {
    types.insert(one.model_type);
    if (one.multimodal) types.insert(one.multimodal->model_type);
  }
  return types;
}

/// That of a multimodal checkpoint's text model, or null if whelp knows no such checkpoint.
const Family* find_text_family(const nlohmann::json& config, std::string_view source) {
  const nlohmann::json& type = member(member(config, kTextConfigKey), "model_type");
  std::vector<std::string_view> possible;
  for (const Family& one : families()) {
    if (!one.multimodal || member(config, "model_type") != nlohmann::json(one.multimodal->model_type)) continue;
    if (type == one.model_type) return &one;
    possible.emplace_back(one.model_type);
  }
  if (possible.empty()) return nullptr;
  if (type.is_null() && possible.size() == 1) return find_family(possible.front());
  refuse(R"({}: the model_type in {} is {}, but whelp runs only "{}" there)", source, kTextConfigKey, excerpt(type),
         fmt::join(possible, R"(", ")"));
}

}  // namespace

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

nlohmann::json config_from_gguf(GgufKeys& keys) {
  std::vector<std::string_view> known;
  for (const Family& one : families()) {
    if (one.from_gguf.config == nullptr) continue;
    known.push_back(one.from_gguf.architecture);
    if (known.back() != keys.architecture()) continue;
    nlohmann::json config = one.from_gguf.config(keys);
    config["model_type"] = one.model_type;
    return config;
  }
  refuse("general.architecture is {}, but of GGUF files whelp runs only {}", quote(keys.architecture()),
         fmt::join(known, ", "));
}

Architecture read_architecture(const nlohmann::json& config, std::string_view source, const NoticeCallback& on_notice,
                               const std::shared_ptr<const Definition>& definition) {
  const nlohmann::json& type = member(config, "model_type");
  if (definition) return Architecture::read(defined_family(definition), config, source);
  if (is_defined_config(config)) refuse("{}: model_type is {}, {}", source, excerpt(type), kNeedsDefinition);
  const Family* known = type.is_string() ? find_family(type.get<std::string>()) : nullptr;
  if (known == nullptr) known = find_text_family(config, source);
  if (known == nullptr) {
    refuse(R"({}: model_type is {}, but whelp runs only "{}")", source, excerpt(type),
           fmt::join(model_types(), R"(", ")"));
  }
  return Architecture::read(*known, config, source, on_notice);
}

}  // namespace whelp
