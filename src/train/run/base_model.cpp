#include "train/run/base_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "hub/cache.h"
#include "infer/prompt.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"
#include "models/defined_model.h"
#include "models/families/bdh.h"
#include "models/families/gpt2.h"
#include "models/families/llama.h"
#include "models/passes.h"
#include "models/trainable_tokens.h"
#include "train/config/architecture_settings.h"
#include "train/config/lora_settings.h"
#include "train/config/resolve.h"
#include "train/config/settings_file.h"
#include "train/config/settings_table.h"
#include "train/run/fine_tuning.h"
#include "train/run/unlearned_tokens.h"
#include "weights/model_saving.h"
#include "weights/token_rows.h"
#include "weights/weights.h"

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
  config.context = std::max(config.context, settings.context);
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

  own["dropout"] = shortest(with_config(*architecture_, [](const auto& config) { return dropout_of(config); }));
  if (const auto* bdh = dynamic_cast<const Bdh*>(architecture_.get())) {
    own["context"] = positions();
    if (!given.contains("quant")) own.merge(low_bit_values(bdh->config()));
  } else {
    own["context"] = std::min(positions(), kLongestTuningContext);
    const bool is_rotary = dynamic_cast<const Llama*>(architecture_.get()) != nullptr;
    const auto asked = given.find("context");
    if (!is_rotary && asked != given.end() && asked->second > SettingValue(positions())) {
      refuse("context is {}, but the model {} has positions for only {}", describe(asked->second), name_, positions());
    }
  }
  SettingValues values = overlay(check_settings(own, name_ + ": "), given);
  if (folder_ && is_hub_name(address_)) values["model"] = address_;
  return values;
}

std::vector<int32_t> BaseModel::other_turn_ends() const {
  try {
    std::vector<int32_t> ends = make_prompt({.messages = {{"user", "Hello"}}}, tokenizer()).ends;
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
  const Architecture* model = architecture_.get();
  if (dynamic_cast<const Llama*>(model) == nullptr && dynamic_cast<const Gpt2*>(model) == nullptr) return {};
  if (settings.lora == 0 && !token_lr_factor(settings)) return {};

  const std::vector<int32_t> used = added_tokens_in(examples, tokenizer());
  std::set<int32_t> unlearned;
  for (const int32_t id : other_turn_ends()) {
    if (std::ranges::binary_search(used, id)) unlearned.insert(id);
  }
  for (const Parameter& table : parameters_of(*model)) {
    if (!is_token_table(table)) continue;
    for (const int32_t id : indistinct_rows(folder().stored_weight(table), used)) unlearned.insert(id);
  }
  if (!unlearned.empty()) {
    notify(on_notice, "the model has never learned {}, so {} of the embedding and the head train {}",
           name_some(unlearned, tokenizer()), unlearned.size() == 1 ? "its rows" : "their rows",
           settings.lora > 0 ? "too" : "at a higher rate");
  }
  return {unlearned.begin(), unlearned.end()};
}

std::shared_ptr<const Architecture> BaseModel::architecture_for(const Settings& settings,
                                                                std::optional<DType> frozen_dtype,
                                                                const std::vector<int32_t>& tokens) const {
  auto model = with_config(*architecture_, [&](const auto& config) { return as_set(config, settings); });
  for (const int32_t token : tokens) {
    if (token < 0 || token >= model->vocabulary()) refuse("the run trains token {}, which {} lacks", token, name_);
  }
  if (settings.lora == 0) return tokens.empty() ? model : std::make_shared<WithTokenRows>(model, tokens);
  LoraConfig config = lora_config(settings, *model, frozen_dtype);
  config.tokens = tokens;
  return std::make_shared<Lora>(model, std::move(config));
}

void BaseModel::load_constants(Runtime& runtime, const Architecture& model) const {
  const std::span<const int32_t> tokens = trainable_tokens(model);
  if (!tokens.empty()) write_token_selector(runtime, model.vocabulary(), tokens);
  std::vector<Parameter> streamed;
  for (const Parameter& parameter : parameters_of(model)) {
    if (parameter.trainable) continue;
    if (tokens.empty() || !is_token_table(parameter)) {
      streamed.push_back(parameter);
      continue;
    }
    HostTensor table = folder().weight(parameter);
    replace_rows(table, tokens, HostTensor::zeros({DType::f32, {std::ssize(tokens), table.type.columns()}}));
    write_weight(runtime, parameter, table);
  }
  load_weights(runtime, streamed);
}

void BaseModel::load_start(Runtime& runtime, const Architecture& model, uint64_t seed) const {
  std::vector<Parameter> own;
  std::vector<Parameter> added;
  const bool is_adapter = dynamic_cast<const Lora*>(&model) != nullptr;
  for (const Parameter& parameter : parameters_of(model)) {
    if (parameter.trainable) (is_adapter || is_token_rows(parameter) ? added : own).push_back(parameter);
  }
  load_weights(runtime, own);
  initialize_weights(runtime, added, seed);

  const std::span<const int32_t> tokens = trainable_tokens(model);
  for (const Parameter& table : parameters_of(model)) {
    if (tokens.empty() || table.trainable || !is_token_table(table)) continue;
    write_weight(runtime, token_rows_of(table, std::ssize(tokens)), gather_rows(folder().stored_weight(table), tokens));
  }
}

void BaseModel::load_weights(Runtime& runtime, std::span<const Parameter> parameters) const {
  whelp::load_weights(runtime, parameters, [&](const Parameter& one) { return folder().stored_weight(one); });
}

const ModelFolder& BaseModel::folder() const {
  if (!folder_) refuse("the checkpoints in {} have gone: resume again, to start from step 0", name_);
  return *folder_;
}

}  // namespace whelp
