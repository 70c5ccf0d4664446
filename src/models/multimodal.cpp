#include "models/multimodal.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "io/json.h"
#include "models/config_values.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr std::string_view kModel = "model.";
constexpr std::string_view kInClass = "model.language_model.";
constexpr std::string_view kNested = "language_model.";

std::string with_start(std::string_view name, std::string_view old_start, std::string_view new_start) {
  return name.starts_with(old_start) ? std::string(new_start).append(name.substr(old_start.size())) : std::string(name);
}

}  // namespace

bool Multimodal::is_of_tower(std::string_view name) const {
  const std::string inner = with_start(name, kModel, "");
  return std::ranges::count(towers, inner.substr(0, inner.find('.'))) > 0;
}

std::string Multimodal::key_of(std::string_view name) const {
  return nests_head ? std::string(kNested).append(name) : multimodal_name(name);
}

json Multimodal::completed(json config) const {
  for (const char* key : {"quantization_config", "auto_map"}) expect_setting(config, key, {nullptr, json::object()});
  expect_setting(config, "is_causal", {true, nullptr});
  json& text = config[kTextConfigKey];
  if (!text.is_object()) refuse("{} must describe the text model, and cannot be {}", kTextConfigKey, excerpt(text));
  // Published checkpoints have it in either place, and the outer one counts.
  constexpr const char* kTied = "tie_word_embeddings";
  const bool is_tied = read_flag(member(config, kTied).is_null() ? text : config, kTied, tied);
  text[kTied] = config[kTied] = is_tied;
  return config;
}

json Multimodal::text_config(const json& config) const {
  json text = config.at(kTextConfigKey);
  for (const std::string_view key : ignored_keys) text.erase(std::string(key));
  return text;
}

std::string multimodal_name(std::string_view name) { return with_start(name, kModel, kInClass); }

std::string text_model_name(std::string_view name) {
  // The last is that of a model which was saved without its head.
  using Renaming = std::pair<std::string_view, std::string_view>;
  for (const auto& [start, own] : std::to_array<Renaming>({{kInClass, kModel},
                                                           {"language_model.model.", kModel},
                                                           {"language_model.lm_head", "lm_head"},
                                                           {kNested, kModel}})) {
    if (name.starts_with(start)) return with_start(name, start, own);
  }
  return std::string(name);
}

}  // namespace whelp
