#include "models/architecture.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_reader.h"
#include "models/config_values.h"
#include "nn/activations.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr const char* kChecksumKey = "definition_checksum";

}  // namespace

struct Architecture::Base {
  Family family;
  json config;
  /// The whole config.json, if `config` is of its text model. Else null.
  json multimodal_config;
  SettingValues tied_settings;
  std::shared_ptr<const LayerGraph> layers;
  ModelSpec spec;
};

Architecture::Architecture(const Family& family, ModelSpec spec, const ConfigReader& file, json multimodal_config) {
  auto layers = LayerGraph::record(spec.sizes, spec.logits);
  base_ = std::make_shared<Base>(Base{family, file.written(), std::move(multimodal_config), file.tied_settings(),
                                      std::move(layers), std::move(spec)});
}

Architecture Architecture::read(const Family& family, const json& config, std::string_view source,
                                const NoticeCallback& on_notice) {
  ConfigReader file(config, {}, on_notice);
  json whole;
  ModelSpec spec;
  try {
    if (family.multimodal && member(config, "model_type") == json(family.multimodal->model_type)) {
      whole = family.multimodal->completed(config);
      file = ConfigReader(family.multimodal->text_config(whole), {}, on_notice);
    }
    spec = family.read(file);
  } catch (const InputError& error) {
    refuse("{}: {}", source, error);
  }
  if (!whole.is_null()) {
    notify(on_notice, "this {} is multimodal: whelp takes only its text model, and keeps the towers as they are",
           family.title);
  }
  return {family, std::move(spec), file, std::move(whole)};
}

Architecture Architecture::from_scratch(const Family& family, int64_t vocabulary, SettingValues settings) {
  settings["vocabulary"] = vocabulary;
  ConfigReader file(nullptr, std::move(settings));
  return {family, family.read(file), file, nullptr};
}

Architecture Architecture::with(const SettingValues& settings) const {
  json whole = base_->multimodal_config;
  ConfigReader file(whole.is_null() ? config_json() : multimodal()->text_config(whole), settings);
  ModelSpec spec = family().read(file);
  for (const auto& item : file.written().items()) {
    if (whole.is_null() || item.value() == member(base_->config, item.key())) continue;
    if (item.value().is_number()) whole[kTextConfigKey][item.key()] = item.value();
    if (item.value().is_object()) {
      refuse("the model's {} would change with its context: add original_max_position_embeddings there", item.key());
    }
  }
  Architecture changed = *this;
  changed.base_ = Architecture(family(), std::move(spec), file, std::move(whole)).base_;
  return changed;
}

Architecture Architecture::with_lora(LoraConfig config) const {
  if (!family().takes_lora) refuse("a {} takes no LoRA: train its own matrices", family().title);
  Architecture adapted = *this;
  adapted.lora_ = checked_lora(std::move(config), parameters_of(base()));
  return adapted;
}

Architecture Architecture::with_trainable_tokens(std::vector<int32_t> tokens) const {
  Architecture changed = *this;
  changed.trainable_tokens_ = std::move(tokens);
  return changed;
}

Architecture Architecture::with_narrow_embeddings(bool narrow) const {
  Architecture changed = *this;
  changed.narrow_embeddings_ = narrow;
  return changed;
}

Architecture Architecture::with_blocks(BlockTypes types) const {
  Architecture changed = *this;
  changed.blocks_.clear();
  if (types.empty()) return changed;
  for (const Parameter& parameter : parameters_of(*this)) {
    auto type = types.extract(parameter.name);
    if (type && is_blocks(type.mapped()) && parameter.takes_blocks() &&
        parameter.shape_of_blocks()[1] % block_of(type.mapped()) == 0) {
      changed.blocks_.insert(std::move(type));
    }
  }
  return changed;
}

Architecture Architecture::base() const {
  Architecture plain = with_trainable_tokens({});
  plain.lora_.reset();
  return plain;
}

const Family& Architecture::family() const { return base_->family; }
const nn::Sizes& Architecture::sizes() const { return base_->spec.sizes; }
const LayerGraph& Architecture::layers() const { return *base_->layers; }

const Multimodal* Architecture::multimodal() const {
  const std::optional<Multimodal>& form = family().multimodal;
  return form && !base_->multimodal_config.is_null() ? &*form : nullptr;
}

std::string Architecture::name_in_class(const std::string& name) const {
  return multimodal() != nullptr ? multimodal_name(name) : name;
}

bool Architecture::carries(std::string_view key) const {
  const std::optional<Multimodal>& form = family().multimodal;
  const std::string name = text_model_name(key);
  return (form && form->is_of_tower(key)) ||
         std::ranges::any_of(base_->spec.carried, [&](const std::string& start) { return name.starts_with(start); });
}

OutputHead Architecture::head(const Scope& root, Value tokens) const {
  OutputHead head{layers().build(root, tokens), std::nullopt, root.pass().upcast_logits};
  if (lora_) add_lora(root, *lora_);
  for (Parameter& parameter : root.graph().parameters) {
    if (narrow_embeddings_ && parameter.is_extra_embedding) parameter.kept_as = DType::bf16;
    for (const auto& [end, order] : base_->spec.file_columns) {
      if (parameter.name.ends_with(end)) parameter.file_columns = order;
    }
    if (const auto type = blocks_.find(parameter.name); type != blocks_.end()) {
      parameter.kept_as = type->second;
      parameter.trainable = false;
    }
  }
  if (!trainable_tokens_.empty()) {
    head.token_rows = add_token_rows(root.graph(), std::ssize(trainable_tokens_)).at(head.table.id());
  }
  return head;
}

Value Architecture::logits(const Scope& root, Value tokens) const {
  const OutputHead end = head(root, tokens);
  const Value predicted = root.pass().predicted;
  return soft_capped(end.raw_logits(predicted ? embedding(end.hidden, predicted) : end.hidden), end.soft_cap);
}

json Architecture::config_json() const {
  if (multimodal() != nullptr) return base_->multimodal_config;
  json config = base_->config;
  config["model_type"] = family().model_type;
  if (family().is_defined) config[kChecksumKey] = checksum();
  if (!family().class_name.empty()) {
    config["architectures"] = json::array({family().class_name});
    // Else transformers would take its defaults for these, which are another tokenizer's.
    config["bos_token_id"] = config["eos_token_id"] = nullptr;
  }
  return config;
}

bool Architecture::has_gguf() const { return base_->spec.gguf != nullptr; }

GgufLayout Architecture::gguf() const {
  if (!has_gguf()) fail("GGUF has no form for a {}", family().title);
  return base_->spec.gguf();
}

void Architecture::check_same_computation(const json& config, std::string_view source) const {
  if (!family().is_defined || !config.contains(kChecksumKey) || config[kChecksumKey] == checksum()) return;
  refuse(
      "{}: the definition {} has the model's parameters, but computes something else than it did in training. Use the "
      "code that trained it or, if the change is meant, delete {} from that file",
      source, quote(family().model_type), kChecksumKey);
}

SettingValues Architecture::fixed_settings() const {
  SettingValues fixed = base_->tied_settings;
  for (const char* name : {"vocabulary", "context", "dropout"}) fixed.erase(name);
  return fixed;
}

SettingValues Architecture::inherited_settings(const SettingValues& given) const {
  SettingValues inherited = base_->spec.inherited_settings ? base_->spec.inherited_settings(given) : SettingValues{};
  inherited["dropout"] = shortest(sizes().dropout);
  return inherited;
}

std::vector<Parameter> parameters_of(const Architecture& model) {
  Graph graph;
  const Pass pass{.positions = graph.input("positions", {DType::i32, {1}})};
  std::ignore = model.head(Scope(pass), graph.input("tokens", {DType::i32, {1}}));
  return std::move(graph.parameters);
}

}  // namespace whelp
