#include "train/base_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "formats/hub_cache.h"
#include "formats/json.h"
#include "formats/messages.h"
#include "generate/prompt.h"
#include "models/bdh.h"
#include "models/config_values.h"
#include "models/defined_model.h"
#include "models/gpt2.h"
#include "models/llama.h"
#include "models/model_saving.h"
#include "models/weights.h"
#include "train/architecture_settings.h"
#include "train/fine_tuning.h"
#include "train/lora_settings.h"
#include "train/settings_file.h"
#include "train/settings_table.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// Another program may have fetched only some of a snapshot, and nothing else would miss these.
bool is_whole(const fs::path& snapshot) {
  const fs::path known_absent = snapshot.parent_path().parent_path() / ".no_exist" / snapshot.filename();
  std::error_code ignored;
  return std::ranges::all_of(
      std::array{"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"},
      [&](const char* file) {
        return fs::exists(snapshot / file, ignored) || fs::exists(known_absent / file, ignored);
      });
}

/// A commit never changes, so the hub is asked for one only if the cache lacks it.
fs::path fetch(const std::string& model, const HubName& name, const HubCallbacks& callbacks) {
  HubSettings cache_alone = HubSettings::from_environment();
  cache_alone.offline = true;
  try {
    if (is_commit(name.revision)) {
      if (fs::path snapshot = locate_model(model, ModelFiles::all, {}, cache_alone); is_whole(snapshot))
        return snapshot;
    }
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the hub may have it
  }
  try {
    return locate_model(model, ModelFiles::all, callbacks);
  } catch (const InputError& error) {
    refuse("{} (to start from scratch, name a preset: {})", error.what(), fmt::join(preset_names(), ", "));
  }
}

/// Calls `visit` with the model's config.
template <typename Visit>
auto with_config(const Architecture& model, Visit visit) {
  if (const auto* bdh = dynamic_cast<const Bdh*>(&model)) return visit(bdh->config());
  if (const auto* llama = dynamic_cast<const Llama*>(&model)) return visit(llama->config());
  if (const auto* defined = dynamic_cast<const DefinedModel*>(&model)) return visit(defined->config());
  return visit(dynamic_cast<const Gpt2&>(model).config());
}

SettingValues own_sizes(const Gpt2Config& /*config*/) { return {{"architecture", std::string("gpt2")}}; }
SettingValues own_sizes(const BdhConfig& config) {
  return {{"architecture", std::string("bdh")}, {"neurons", config.neurons}};
}
SettingValues own_sizes(const LlamaConfig& config) {
  return {{"architecture", std::string("llama")}, {"key_heads", int64_t{config.key_heads}}, {"hidden", config.hidden}};
}
SettingValues own_sizes(const DefinedConfig& config) {
  return {{"architecture", architecture_name(*config.definition)}};
}

float dropout_of(const LlamaConfig& config) { return config.attention_dropout; }
float dropout_of(const auto& config) { return config.dropout; }

std::shared_ptr<const Architecture> as_set(Gpt2Config config, const Settings& settings) {
  config.dropout = static_cast<float>(settings.dropout);
  return std::make_shared<Gpt2>(config);
}
std::shared_ptr<const Architecture> as_set(LlamaConfig config, const Settings& settings) {
  config.attention_dropout = static_cast<float>(settings.dropout);
  return std::make_shared<Llama>(config);
}
std::shared_ptr<const Architecture> as_set(DefinedConfig config, const Settings& settings) {
  config.dropout = static_cast<float>(settings.dropout);
  return std::make_shared<DefinedModel>(std::move(config));
}
std::shared_ptr<const Architecture> as_set(const BdhConfig& config, const Settings& settings) {
  return make_architecture(settings, config.vocabulary);
}

/// As --tokenizer would name it.
std::string kind_of(const Tokenizer& tokenizer) {
  if (tokenizer.takes_any_bytes() && tokenizer.size() == 256) return "byte";
  if (tokenizer.vocabulary().style == Vocabulary::Style::kCharacters) return "char";
  return fmt::format("{}{}", kLearnedPrefix, tokenizer.size());
}

DType dtype_of_matrices(const ModelFolder& folder) {
  std::set<DType> types;
  for (const Parameter& parameter : parameters_of(*folder.base())) {
    if (parameter.shape.size() > 1) types.insert(folder.stored_weight(parameter).type.dtype);
  }
  return types.size() == 1 && size_of(*types.begin()) == 2 ? *types.begin() : DType::f32;
}

}  // namespace

BaseModel BaseModel::open(const std::string& model, const fs::path& out, const HubCallbacks& callbacks,
                          const std::shared_ptr<const Definition>& definition) {
  BaseModel base;
  base.name_ = quote_path(model);
  std::error_code ignored;
  fs::path path = model;
  if (fs::status(path, ignored).type() == fs::file_type::not_found) {
    const std::optional<HubName> name = HubName::parse(model);
    if (!name) {
      refuse("model {} is not a preset or a folder: use {}, a folder such as a run's --out, or a name on the hub",
             base.name_, fmt::join(preset_names(), ", "));
    }
    path = fetch(model, *name, callbacks);
    base.address_ = fmt::format("{}@{}", name->repository, path.filename().string());
  }
  if (fs::equivalent(path, out, ignored)) {
    refuse("{} is both --model and --out, and training would overwrite it: choose another --out", base.name_);
  }
  if (Adapter::is_in(path)) {
    refuse(
        "{0} is a LoRA adapter: merge it with `whelp export {0} --format hf --out merged`, and train that. To make "
        "its own run longer, use --resume with more --steps",
        base.name_);
  }
  const ModelFolder& folder = base.folder_.emplace(path, callbacks, definition);
  if (folder.is_packed()) {
    refuse("{} is packed, and lacks the float weights that training needs: use the folder that it was exported from",
           base.name_);
  }
  if (base.address_.empty()) base.address_ = folder.base_name();
  base.architecture_ = folder.base();
  base.dtype_ = dtype_of_matrices(folder);
  return base;
}

BaseModel BaseModel::kept_in(const fs::path& out, const std::shared_ptr<const Definition>& definition) {
  BaseModel base;
  base.name_ = quote_path(out);
  const nlohmann::json config = read_json_object(out / kConfigFile);
  base.architecture_ = read_architecture(config, quote_path(out / kConfigFile), {}, definition);
  base.dtype_ = described_dtype(config);
  base.kept_tokenizer_ = load_tokenizer(out);
  return base;
}

void BaseModel::keep(const fs::path& out, const Architecture& trained) const {
  if (folder_) describe_model(out, trained, tokenizer(), {.base = address_, .dtype = dtype_});
}

std::string BaseModel::fingerprint() const { return folder().base_fingerprint(); }

SettingValues BaseModel::sizes() const {
  return with_config(*architecture_, [](const auto& config) {
    return overlay({{"layers", int64_t{config.layers}}, {"heads", int64_t{config.heads}}, {"width", config.width}},
                   own_sizes(config));
  });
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
  own["tokenizer"] = kind_of(tokenizer());
  for (const auto& [name, value] : own) {
    const auto found = given.find(name);
    if (found == given.end() || found->second == value) continue;
    refuse("{} is {} in the model {}, not {}: leave it out, or start from a preset", name, describe(value), name_,
           describe(found->second));
  }

  const int64_t positions = architecture_->context();
  own["dropout"] = shortest(with_config(*architecture_, [](const auto& config) { return dropout_of(config); }));
  if (const auto* bdh = dynamic_cast<const Bdh*>(architecture_.get())) {
    own["context"] = positions;
    if (!given.contains("quant")) own.merge(low_bit_values(bdh->config()));
  } else {
    own["context"] = std::min(positions, kLongestTuningContext);
    if (const auto asked = given.find("context"); asked != given.end() && asked->second > SettingValue(positions)) {
      refuse("context is {}, but the model {} has positions for only {}", describe(asked->second), name_, positions);
    }
  }
  SettingValues values = overlay(check_settings(own, name_ + ": "), given);
  if (folder_ && is_hub_name(address_)) values["model"] = address_;
  return values;
}

void BaseModel::end_at_turns() {
  if (!folder_) return;
  TokenizerInfo info = tokenizer().info();
  try {
    for (const int32_t id : make_prompt({.messages = {{"user", "Hello"}}}, tokenizer()).ends) {
      if (std::ranges::count(info.roles.ends, id) == 0) info.roles.ends.push_back(id);
    }
  } catch (const InputError&) {
    return;  // the template wants more than a user's message
  }
  folder_->tokenizer().set_info(std::move(info));
}

std::shared_ptr<const Architecture> BaseModel::architecture_for(const Settings& settings,
                                                                std::optional<DType> frozen_dtype) const {
  auto model = with_config(*architecture_, [&](const auto& config) { return as_set(config, settings); });
  if (settings.lora == 0) return model;
  return std::make_shared<Lora>(model, lora_config(settings, *model, frozen_dtype));
}

void BaseModel::load_weights(Runtime& runtime, std::span<const Parameter> parameters) const {
  whelp::load_weights(runtime, parameters, [&](const Parameter& one) { return folder().stored_weight(one); });
}

const ModelFolder& BaseModel::folder() const {
  if (!folder_) refuse("the checkpoints in {} have gone: resume again, to start from step 0", name_);
  return *folder_;
}

}  // namespace whelp
