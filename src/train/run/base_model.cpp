#include "train/run/base_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/mentions.h"
#include "hub/cache.h"
#include "infer/prompt.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/registry.h"
#include "models/trainable_tokens.h"
#include "text/files/tokenizer_settings.h"
#include "train/config/architecture_settings.h"
#include "train/config/lora_settings.h"
#include "train/config/presets.h"
#include "train/config/resolve.h"
#include "train/config/settings_file.h"
#include "train/config/settings_table.h"
#include "train/run/fine_tuning.h"
#include "train/run/unlearned_tokens.h"
#include "weights/model_saving.h"
#include "weights/packed_ternary.h"
#include "weights/token_rows.h"
#include "weights/weights.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// In a run's folder: what every model that it saves has beside the weights of its checkpoints.
constexpr const char* kCarriedFile = "checkpoints/carried.safetensors";

/// Another program may have fetched only some of a snapshot, and nothing else would miss these.
bool is_whole(const fs::path& snapshot) {
  const fs::path known_absent = snapshot.parent_path().parent_path() / ".no_exist" / snapshot.filename();
  std::error_code ignored;
  const auto is_known = [&](const char* file) {
    return fs::exists(snapshot / file, ignored) || fs::exists(known_absent / file, ignored);
  };
  const std::array usual{"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"};
  const bool is_multimodal = read_json_object(snapshot / kConfigFile).contains(kTextConfigKey);
  return std::ranges::all_of(usual, is_known) && (!is_multimodal || std::ranges::all_of(kProcessorFiles, is_known));
}

/// A commit never changes, so the hub is asked for one only if the cache lacks it.
fs::path fetch(const std::string& model, const HubName& name, const HubCallbacks& callbacks) {
  HubSettings cache_alone = HubSettings::from_environment();
  cache_alone.offline = true;
  try {
    if (is_commit(name.revision)) {
      if (fs::path snapshot = locate_model(model, ModelFiles::all, {}, cache_alone);
          !name.tag.empty() || is_whole(snapshot))
        return snapshot;
    }
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the hub may have it
  }
  try {
    return locate_model(model, ModelFiles::all, callbacks);
  } catch (const InputError& error) {
    refuse("{} (to start from scratch, name a preset: {})", error, fmt::join(preset_names(), ", "));
  }
}

/// Those that the model's parameters fix, and its architecture.
SettingValues own_settings(const Architecture& model) {
  return overlay(model.fixed_settings(), {{"architecture", architecture_name(model.family())}});
}

/// As the setting `tokenizer` would name it.
std::string kind_of(const Tokenizer& tokenizer) {
  if (tokenizer.takes_any_bytes() && tokenizer.size() == 256) return "byte";
  if (tokenizer.vocabulary().style == Vocabulary::Style::kCharacters) return "char";
  return fmt::format("{}{}", kLearnedPrefix, tokenizer.size());
}

DType dtype_of_matrices(const ModelStore& folder) {
  std::set<DType> types;
  for (const Parameter& parameter : folder.parameters()) {
    if (parameter.shape.size() == 1 || is_stored_as_codes(parameter)) continue;
    for (const StoredWeight& part : folder.stored_parts(parameter)) types.insert(part.type.dtype);
  }
  return types.size() == 1 && size_of(*types.begin()) == 2 ? *types.begin() : DType::f32;
}

std::string name_some(const std::set<int32_t>& tokens, const Tokenizer& tokenizer) {
  constexpr size_t kMostNamed = 4;
  std::vector<std::string> names;
  for (const int32_t id : tokens) {
    if (names.size() < kMostNamed) names.push_back(quote(tokenizer.spelling(id)));
  }
  const std::string rest = tokens.size() > kMostNamed ? fmt::format(" and {} more", tokens.size() - kMostNamed) : "";
  return fmt::format("{}{}", fmt::join(names, ", "), rest);
}

}  // namespace

BaseModel BaseModel::open(const std::string& model, const fs::path& out, const HubCallbacks& callbacks,
                          const std::shared_ptr<const Definition>& definition, const Mix* mix) {
  BaseModel base;
  base.name_ = quote_path(model);
  std::error_code ignored;
  fs::path path = model;
  if (fs::status(path, ignored).type() == fs::file_type::not_found) {
    const std::optional<HubName> name = HubName::parse(model);
    if (!name) {
      refuse("model {} is not a preset or a folder: use {}, a folder such as a run's {}, or a name on the hub",
             base.name_, fmt::join(preset_names(), ", "), option("out"));
    }
    path = fetch(model, *name, callbacks);
    base.address_ = pinned_name(*name, path);
  }
  if (fs::equivalent(path, out, ignored)) {
    refuse("{0} is both {1} and {2}, and training would overwrite it: choose another {2}", base.name_, option("model"),
           option("out"));
  }
  if (Adapter::is_in(path)) {
    refuse("{} is a LoRA adapter: merge it with {}, and train that. To make its own run longer, use {} with more {}",
           base.name_, command("export", model, {option("format", "hf"), option("out", "merged")}),
           option("resume", true), option("steps"));
  }
  const ModelStore& folder = base.folder_.emplace(path, callbacks, definition, mix);
  if (!folder.architecture().family().takes_lora && folder.is_packed()) {
    refuse("{} is packed, and lacks the float weights that training needs: use the folder that it was exported from",
           base.name_);
  }
  if (base.address_.empty()) base.address_ = folder.base_name();
  base.architecture_ = folder.architecture();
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
  if (std::error_code ignored; fs::exists(out / kCarriedFile, ignored)) {
    base.kept_carried_.emplace(out / kCarriedFile);
  } else if (base.architecture_->multimodal() != nullptr) {
    refuse("{} is missing, which holds the model's towers; a copy of the run's {} will do in its place",
           quote_path(out / kCarriedFile), kWeightsFile);
  }
  return base;
}

void BaseModel::keep(const fs::path& out, const Architecture& trained) const {
  if (!folder_) return;
  describe_model(out, trained, tokenizer(), {.base = address_, .dtype = dtype_});
  if (trained.lora()) return;
  if (const std::vector<TensorToWrite> tensors = carried(); !tensors.empty() || trained.multimodal() != nullptr) {
    write_safetensors(out / kCarriedFile, tensors);
  }
}

std::vector<TensorToWrite> BaseModel::carried() const {
  if (folder_) return folder_->carried();
  if (!kept_carried_) return {};
  std::vector<TensorToWrite> tensors;
  for (const auto& [key, entry] : kept_carried_->entries()) {
    if (architecture_->carries(key)) tensors.push_back(unchanged(*kept_carried_, key));
  }
  return tensors;
}

std::string BaseModel::fingerprint() const { return folder().base_fingerprint(); }

std::optional<std::string_view> BaseModel::own_preset() const {
  const SettingValues own = own_settings(*architecture_);
  for (const std::string_view name : preset_names()) {
    const SettingValues preset = values_of(preset_settings(name));
    if (overlay(preset, own) == preset) return name;
  }
  return std::nullopt;
}

SettingValues BaseModel::under(const SettingValues& given) const {
  SettingValues own = own_settings(*architecture_);
  own["tokenizer"] = kind_of(tokenizer());
  for (const auto& [name, value] : own) {
    const auto found = given.find(name);
    if (found == given.end() || found->second == value) continue;
    if (name == "architecture" && is_kind_of(std::get<std::string>(value), std::get<std::string>(found->second))) {
      continue;
    }
    refuse("{} is {} in the model {}, not {}: leave it out, or start from a preset", name, describe(value), name_,
           describe(found->second));
  }

  const Family& family = architecture_->family();
  own.merge(architecture_->inherited_settings(given));
  own["context"] = family.is_fine_tuned ? std::min(positions(), kLongestTuningContext) : positions();
  const auto asked = given.find("context");
  if (!family.context_may_grow && asked != given.end() && asked->second > SettingValue(positions())) {
    refuse("context is {}, but the model {} has positions for only {}", describe(asked->second), name_, positions());
  }
  SettingValues values = overlay(check_settings(own, name_ + ": "), given);
  if (folder_ && is_hub_name(address_)) values["model"] = address_;
  return values;
}

std::vector<int32_t> BaseModel::other_turn_ends() const {
  try {
    std::vector<int32_t> ends = PromptBuilder(tokenizer()).build({.messages = {{"user", "Hello"}}}).ends;
    std::erase_if(ends, [&](int32_t id) { return std::ranges::count(tokenizer().roles().ends, id) > 0; });
    return ends;
  } catch (const InputError&) {
    return {};  // the template wants more than a user's message
  }
}

void BaseModel::end_at_turns() {
  if (!folder_) return;
  TokenizerInfo info = tokenizer().info();
  std::ranges::copy(other_turn_ends(), std::back_inserter(info.roles.ends));
  tokenizer().set_info(std::move(info));
}

std::vector<int32_t> BaseModel::tokens_to_train(const Settings& settings, const Examples& examples,
                                                const NoticeCallback& on_notice) const {
  if (!architecture_->family().is_fine_tuned || (settings.lora == 0 && !token_lr_factor(settings))) return {};

  const std::vector<int32_t> used = added_tokens_in(examples, tokenizer());
  std::set<int32_t> unlearned;
  for (const int32_t id : other_turn_ends()) {
    if (std::ranges::binary_search(used, id)) unlearned.insert(id);
  }
  for (const Parameter& table : parameters_of(*architecture_)) {
    if (!is_token_table(table)) continue;
    for (const int32_t id : indistinct_rows(exact_table(table), used)) unlearned.insert(id);
  }
  if (!unlearned.empty()) {
    notify(on_notice, "the model has never learned {}, so {} of the embedding and the head train {}",
           name_some(unlearned, tokenizer()), unlearned.size() == 1 ? "its rows" : "their rows",
           settings.lora > 0 ? "too" : "at a higher learning rate");
  }
  return {unlearned.begin(), unlearned.end()};
}

std::shared_ptr<const Architecture> BaseModel::architecture_for(const Settings& settings,
                                                                std::optional<DType> frozen_dtype,
                                                                const std::vector<int32_t>& tokens) const {
  if (settings.lora == 0 && std::ranges::any_of(parameters_of(*architecture_), is_stored_as_codes)) {
    refuse("{} is packed, and lacks the float weights that training all of it needs: add {}, or use its master weights",
           name_, option("lora", 16));
  }
  if (settings.lora > 0 && has_blocks() && frozen_dtype == DType::e4m3) {
    refuse("fp8 would round the blocks of {} again: use {}", name_, option("precision", "bf16"));
  }
  SettingValues changes = model_settings(settings);
  if (!architecture_->family().carries_state) changes["context"] = std::max(positions(), settings.context);
  Architecture model = architecture_->with(changes).with_trainable_tokens(tokens);
  if (settings.lora == 0) model = model.with_narrow_embeddings(false).with_blocks({});
  for (const int32_t token : tokens) {
    if (token < 0 || token >= model.vocabulary()) refuse("the run trains token {}, which {} lacks", token, name_);
  }
  return std::make_shared<Architecture>(
      settings.lora == 0 ? model : model.with_lora(lora_config(settings, model, frozen_dtype)));
}

void BaseModel::load_constants(Runtime& runtime, const Architecture& model) const {
  const std::span<const int32_t> tokens = model.trainable_tokens();
  if (!tokens.empty()) write_token_selector(runtime, model.vocabulary(), tokens);
  std::vector<Parameter> constants = parameters_of(model);
  std::erase_if(constants, [&](const Parameter& parameter) { return is_in_checkpoints(parameter, model); });
  load_weights(runtime, constants, [&](const Parameter& parameter) -> StoredWeight {
    if (tokens.empty() || !is_token_table(parameter)) return folder().weight_to_load(parameter);
    return without_rows(folder().stored_weight(parameter), tokens);
  });
}

void BaseModel::load_start(Runtime& runtime, const Architecture& model, uint64_t seed) const {
  std::vector<Parameter> own;
  std::vector<Parameter> added;
  for (const Parameter& parameter : parameters_of(model)) {
    if (is_in_checkpoints(parameter, model))
      (model.lora() || is_token_rows(parameter) ? added : own).push_back(parameter);
  }
  load_weights(runtime, own, [&](const Parameter& parameter) { return folder().stored_weight(parameter); });
  initialize_weights(runtime, added, seed);

  const std::span<const int32_t> tokens = model.trainable_tokens();
  for (const Parameter& table : parameters_of(model)) {
    if (tokens.empty() || table.trainable || !is_token_table(table)) continue;
    write_weight(runtime, token_rows_of(table, std::ssize(tokens)), gather_rows(exact_table(table), tokens));
  }
}

const ModelStore& BaseModel::folder() const {
  if (!folder_) refuse("the checkpoints in {} have gone: resume again, to start from step 0", name_);
  return *folder_;
}

}  // namespace whelp
