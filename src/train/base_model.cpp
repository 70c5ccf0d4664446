#include "train/base_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/json.h"
#include "formats/messages.h"
#include "models/bdh_config.h"
#include "models/config_values.h"
#include "models/gpt2_config.h"
#include "models/weights.h"
#include "train/architecture_settings.h"
#include "train/settings_file.h"
#include "train/settings_table.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

std::variant<Gpt2Config, BdhConfig> read_config(const nlohmann::json& file, std::string_view source) {
  if (member(file, "model_type") == "bdh") return read_bdh_config(file, source);
  return read_gpt2_config(file, source);
}

}  // namespace

BaseModel BaseModel::open(const fs::path& path, const fs::path& out) {
  BaseModel base;
  base.name_ = quote_path(path);
  std::error_code ignored;
  if (fs::status(path, ignored).type() == fs::file_type::not_found) {
    refuse("model {} is not a preset or a folder: use {}, or a folder such as a run's --out", base.name_,
           fmt::join(preset_names(), ", "));
  }
  if (fs::equivalent(path, out, ignored)) {
    refuse("{} is both --model and --out, and training would overwrite it: choose another --out", base.name_);
  }
  const ModelFolder& folder = base.folder_.emplace(path);
  if (folder.is_packed()) {
    refuse("{} is packed, and lacks the float weights that training needs: use the folder that it was exported from",
           base.name_);
  }
  base.config_ = read_config(folder.architecture().config_json(), base.name_);
  return base;
}

BaseModel BaseModel::kept_in(const fs::path& out) {
  BaseModel base;
  base.name_ = quote_path(out);
  base.config_ = read_config(read_json_object(out / kConfigFile), quote_path(out / kConfigFile));
  base.kept_tokenizer_ = load_tokenizer(out);
  return base;
}

void BaseModel::keep(const fs::path& out, const Architecture& trained) const {
  write_json(out / kConfigFile, trained.config_json());
  save_tokenizer(out, tokenizer());
}

SettingValues BaseModel::sizes() const {
  const auto common = [](const auto& config) -> SettingValues {
    return {{"layers", int64_t{config.layers}}, {"heads", int64_t{config.heads}}, {"width", config.width}};
  };
  SettingValues values = std::visit(common, config_);
  const auto* bdh = std::get_if<BdhConfig>(&config_);
  values["architecture"] = std::string(bdh != nullptr ? "bdh" : "gpt2");
  if (bdh != nullptr) values["neurons"] = bdh->neurons;
  return values;
}

std::optional<std::string_view> BaseModel::own_preset() const {
  const SettingValues own = sizes();
  for (const std::string_view name : preset_names()) {
    const SettingValues preset = values_of(preset_settings(name));
    if (overlay(preset, own) == preset) return name;
  }
  return std::nullopt;
}

SettingValues BaseModel::under(const SettingValues& given) const {
  SettingValues own = sizes();
  own["tokenizer"] = std::string(tokenizer().takes_any_bytes() ? "byte" : "char");
  for (const auto& [name, value] : own) {
    const auto found = given.find(name);
    if (found == given.end() || found->second == value) continue;
    refuse("{} is {} in the model {}, not {}: leave it out, or start from a preset", name, describe(value), name_,
           describe(found->second));
  }

  std::visit(
      [&](const auto& config) {
        own["context"] = config.context;
        own["dropout"] = shortest(config.dropout);
      },
      config_);
  if (const auto* bdh = std::get_if<BdhConfig>(&config_)) {
    if (!given.contains("quant")) own.merge(low_bit_values(*bdh));
  } else if (const auto asked = given.find("context"); asked != given.end() && asked->second > own["context"]) {
    refuse("context is {}, but the model {} has positions for only {}", describe(asked->second), name_,
           describe(own["context"]));
  }
  return overlay(check_settings(own, name_ + ": "), given);
}

std::unique_ptr<Architecture> BaseModel::architecture_for(const Settings& settings) const {
  if (const auto* bdh = std::get_if<BdhConfig>(&config_)) return make_architecture(settings, bdh->vocabulary);
  Gpt2Config config = std::get<Gpt2Config>(config_);
  config.dropout = static_cast<float>(settings.dropout);
  return std::make_unique<Gpt2>(config);
}

void BaseModel::load_weights(Runtime& runtime, std::span<const Parameter> parameters) const {
  if (!folder_) refuse("the checkpoints in {} have gone: resume again, to start from step 0", name_);
  for (const Parameter& parameter : parameters) write_weight(runtime, parameter, folder_->weight(parameter));
}

}  // namespace whelp
