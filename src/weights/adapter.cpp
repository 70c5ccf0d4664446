#include "weights/adapter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/tasks.h"
#include "io/gguf_file.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"
#include "models/trainable_tokens.h"
#include "weights/adapter_settings.h"
#include "weights/expert_factors.h"
#include "weights/folder_source.h"
#include "weights/token_rows.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Modules = std::set<std::string>;

fs::path find_weights(const fs::path& folder) {
  std::error_code error;
  if (!fs::exists(folder / kAdapterWeightsFile, error) && fs::exists(folder / "adapter_model.bin", error)) {
    refuse("{} holds its adapter as a pickle, which is never loaded because it can run code; save it as {}",
           quote_path(folder), kAdapterWeightsFile);
  }
  return folder / kAdapterWeightsFile;
}

/// Those that have a tensor whose name ends so. PEFT saves the modules that its settings chose, so the keys tell them
/// whatever the settings' form.
Modules modules_in(const SafetensorsFile& file, std::initializer_list<std::string_view> suffixes) {
  Modules modules;
  for (const auto& [key, entry] : file.entries()) {
    const auto ends_key = [&name = key](std::string_view suffix) { return name.ends_with(suffix); };
    if (!key.starts_with(kAdapterPrefix) || std::ranges::none_of(std::array{kLoraA, kLoraB, kTokenRows}, ends_key)) {
      refuse(
          "{} has a tensor {}, but whelp reads only trainable tokens, and the lora_A and lora_B of matrices in the "
          "blocks",
          quote_path(file.path()), quote(key));
    }
    const std::string name = key.substr(std::string_view(kAdapterPrefix).size());
    for (const std::string_view suffix : suffixes) {
      if (name.ends_with(suffix)) modules.insert(name.substr(0, name.size() - suffix.size()));
    }
  }
  return modules;
}

/// The setting is a list for the embedding, or an object with a list for each table.
std::vector<int32_t> tokens_of(const std::string& module, const json& setting) {
  const json* list = setting.is_array() && module + ".weight" != kHeadKey ? &setting : nullptr;
  for (const auto& item : setting.items()) {
    if (setting.is_object() && module.ends_with(item.key())) list = &item.value();
  }
  if (list == nullptr || !list->is_array()) {
    refuse("{} has no list for {}, whose rows {} has", kTokensSetting, quote(module), kAdapterWeightsFile);
  }
  std::vector<int32_t> tokens;
  std::set<int64_t> seen;
  for (const json& token : *list) {
    if (!token.is_number_unsigned() || token >= kMaxVocabulary || !seen.insert(token.get<int64_t>()).second) {
      refuse("{} must hold ids of tokens, each once, but has {}", kTokensSetting, excerpt(token));
    }
    tokens.push_back(token.get<int32_t>());
  }
  return tokens;
}

std::string rows_key(const Parameter& table) { return kAdapterPrefix + module_of(table) + std::string(kTokenRows); }

/// Adds scale · left · right to an f32 matrix, or to each of several that lie one below the other.
void add_products(HostTensor& weight, const HostTensor& left, const HostTensor& right, float scale, int64_t matrices) {
  const int64_t rows = weight.type.rows() / matrices;
  const int64_t columns = weight.type.columns();
  const int64_t rank = left.type.columns();
  run_tasks(matrices, 0, [&](size_t index) {
    const auto matrix = static_cast<int64_t>(index);
    std::vector<float> term(columns);
    for (int64_t row = matrix * rows; row < (matrix + 1) * rows; ++row) {
      std::ranges::fill(term, 0.0F);
      for (int64_t k = 0; k < rank; ++k) {
        const float share = left.as<float>()[row * rank + k];
        const std::span direction = right.as<float>().subspan((matrix * rank + k) * columns, columns);
        for (int64_t c = 0; c < columns; ++c) term[c] += share * direction[c];
      }
      const std::span target = weight.as<float>().subspan(row * columns, columns);
      for (int64_t c = 0; c < columns; ++c) target[c] += scale * term[c];
    }
  });
}

/// PEFT counts a path from the working folder, so it gets that form if both models lie below it. Any other counts from
/// the adapter's folder. An absolute one would tell whoever gets the adapter of this machine and its user.
std::string relative_name(const fs::path& base, const fs::path& folder) {
  const fs::path here = fs::current_path();
  const auto is_below = [&](const fs::path& path) { return *fs::proximate(path, here).begin() != ".."; };
  const fs::path start = is_below(base) && is_below(folder) ? here : folder;
  const fs::path path = is_gguf_file(base)
                            ? (fs::proximate(base.parent_path(), start) / base.filename()).lexically_normal()
                            : fs::proximate(base, start);
  return (*path.begin() == ".." ? path : "." / path).generic_string();
}

/// A relative path counts from the working folder, as in PEFT. Those that relative_name gives count from the adapter's
/// folder or from one above it, and an adapter that whelp trained looks there first.
std::string resolve_base(const std::string& name, const fs::path& folder, bool is_whelps) {
  std::error_code error;
  const fs::path first = *fs::path(name).begin();
  if ((first != "." && first != "..") || (!is_whelps && has_model_weights(name))) return name;
  for (fs::path start = fs::canonical(folder, error); !start.empty(); start = start.parent_path()) {
    if (has_model_weights(start / name)) return lasting_path(start / name).string();
    if (start == start.parent_path()) break;
  }
  return name;
}

}  // namespace

json adapter_config_json(const Architecture& model, const std::string& base, const fs::path& folder) {
  const std::vector<Parameter> parameters = parameters_of(model.base());
  const bool fan_in_fan_out =
      std::ranges::find(parameters, HiddenLayout::inputs_by_outputs, &Parameter::hidden) != parameters.end();
  const bool is_local = fs::path(base).is_absolute();
  const size_t at = is_local ? std::string::npos : base.find('@');
  const double alpha = shortest(model.lora()->scale * static_cast<float>(model.lora()->rank));
  json config{{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", is_local ? relative_name(base, folder) : base.substr(0, at)},
              {"revision", at == std::string::npos ? json() : json(base.substr(at + 1))},
              {"r", model.lora()->rank},
              {"lora_alpha", alpha == std::round(alpha) ? json(std::llround(alpha)) : json(alpha)},
              {"lora_dropout", 0.0},
              {"fan_in_fan_out", fan_in_fan_out},
              {"bias", "none"},
              {"inference_mode", true}};
  describe_targets(config, *model.lora(), parameters);
  if (model.multimodal() != nullptr) {
    // Short names would choose the towers' modules too.
    json& targets = config["target_modules"] = json::array();
    for (const std::string& module : model.lora()->modules) targets.push_back(model.name_in_class(module));
  }
  if (const auto& tokens = model.trainable_tokens(); !tokens.empty()) {
    for (const Parameter& table : parameters) {
      if (!is_token_table(table)) continue;
      config[kTokensSetting][model.name_in_class(module_of(table))] = std::vector(tokens.begin(), tokens.end());
    }
  }
  return config;
}

bool Adapter::is_in(const fs::path& folder) {
  std::error_code error;
  return fs::exists(folder / kAdapterConfigFile, error);
}

Adapter::Adapter(const fs::path& folder) : file_(find_weights(folder)) {
  const json file = read_json_object(folder / kAdapterConfigFile);
  try {
    read_settings(file);
  } catch (const InputError& error) {
    refuse("{}: {}", quote_path(folder / kAdapterConfigFile), error);
  }
}

void Adapter::read_settings(const json& file) {
  refuse_variants(file);
  const json& base = member(file, "base_model_name_or_path");
  if (base.is_string()) base_name_ = base.get<std::string>();
  if (base_name_.empty())
    refuse("base_model_name_or_path is {}; set it to the base model's folder or name", excerpt(base));
  base_name_ = resolve_base(base_name_, file_.path().parent_path(), metadata().contains(kBaseFingerprintKey));
  std::error_code error;
  if (const json& revision = member(file, "revision"); revision.is_string() && !fs::exists(base_name_, error)) {
    base_name_ += "@" + revision.get<std::string>();
  }

  config_ = read_lora(file, modules_in(file_, {kLoraA, kLoraB}));
  if (config_.modules.empty()) refuse("{} has no tensors of LoRA", quote_path(file_.path()));

  const json& tokens = member(file, kTokensSetting);
  for (const std::string& module : modules_in(file_, {kTokenRows})) tokens_[module] = tokens_of(module, tokens);
  if (tokens_.size() < (tokens.is_array() ? std::min<size_t>(tokens.size(), 1) : tokens.size())) {
    refuse("{} is {}, but {} lacks those rows", kTokensSetting, excerpt(tokens), kAdapterWeightsFile);
  }
}

void Adapter::keep_to_text_model(const Multimodal& base, const NoticeCallback& on_notice) {
  const std::string folder = quote_path(file_.path().parent_path());
  Modules of_towers;
  for (const std::string& module : std::exchange(config_.modules, {})) {
    base.is_of_tower(module) ? of_towers.insert(module) : config_.modules.insert(text_model_name(module));
  }
  if (config_.modules.empty()) {
    refuse("the adapter in {} changes only towers, such as {}, and whelp runs the text model alone", folder,
           quote(*of_towers.begin()));
  }
  if (!of_towers.empty()) {
    notify(on_notice, "the adapter in {} also changes {} of the towers, such as {}: whelp leaves that out", folder,
           counted(std::ssize(of_towers), "module"), quote(*of_towers.begin()));
  }
  for (auto& [module, tokens] : std::exchange(tokens_, {})) tokens_[text_model_name(module)] = std::move(tokens);
  file_.rename([&](const std::string& key) {
    const std::string name = key.substr(std::string_view(kAdapterPrefix).size());
    return base.is_of_tower(name) ? "" : kAdapterPrefix + text_model_name(name);
  });
}

void Adapter::read_expert_layout(std::span<const Parameter> base_parameters) {
  for (const Parameter& matrices : base_parameters) {
    if (!matrices.is_of_experts()) continue;
    const std::string experts = matrices.name.substr(0, matrices.name.rfind('.') + 1);
    for (const std::string& module : config_.modules) {
      if (!module.starts_with(experts) || module.find('.', experts.size()) == std::string::npos) continue;
      refuse("it adapts single experts, such as {}; load and save it with PEFT 0.19 or later, which joins them",
             quote(module));
    }
    if (!config_.modules.contains(matrices.name)) continue;
    const StoredFactor a(factors_of(matrices, config_).front(), config_);
    const auto found = file_.entries().find(kAdapterPrefix + a.name());
    if (found == file_.entries().end() || found->second.shape == a.shape()) continue;
    config_.swaps_expert_factors = !config_.swaps_expert_factors;
    return;
  }
}

Architecture Adapter::lay_over(const Architecture& model, StoredWeights base) try {
  const std::vector<Parameter> base_parameters = parameters_of(model);
  read_expert_layout(base_parameters);
  BlockTypes blocks = model.blocks();
  for (const Parameter& table : base_parameters) {
    if (tokens_in(table) != nullptr) blocks.erase(table.name);
  }
  Architecture adapted = model.with_blocks(std::move(blocks)).with_lora(config_);
  check(parameters_of(adapted));
  base_ = std::move(base);
  return adapted;
} catch (const InputError& error) {
  refuse("the adapter in {} does not fit its base {}: {}", quote_path(file_.path().parent_path()), quote(base_name_),
         error);
}

const std::vector<int32_t>* Adapter::tokens_in(const Parameter& table) const {
  const auto found = tokens_.find(module_of(table));
  return is_token_table(table) && found != tokens_.end() ? &found->second : nullptr;
}

std::vector<TensorSource::Entry> Adapter::entries_for(const Parameter& parameter) const {
  if (parameter.trainable && parameter.is_of_experts()) {
    const StoredFactor factor(parameter, config_);
    return {{kAdapterPrefix + factor.name(), {DType::f32, factor.shape()}}};
  }
  if (parameter.trainable) return {{kAdapterPrefix + parameter.name, {DType::f32, parameter.shape}}};
  const std::vector<int32_t>* tokens = tokens_in(parameter);
  if (tokens == nullptr) return {};
  return {{rows_key(parameter), {DType::f32, {std::ssize(*tokens), parameter.shape[1]}}}};
}

void Adapter::check_contents(std::span<const Parameter> parameters) const {
  for (const Parameter& table : parameters) {
    const std::vector<int32_t>* tokens = tokens_in(table);
    if (tokens == nullptr) continue;
    for (const int32_t token : *tokens) {
      if (token >= table.shape[0]) refuse("{} has {}, but ids end at {}", kTokensSetting, token, table.shape[0] - 1);
    }
  }
}

StoredWeight Adapter::read_factor(const Parameter& factor) const {
  if (!factor.is_of_experts()) return file_.view(kAdapterPrefix + factor.name);
  const StoredFactor stored(factor, config_);
  return to_stored_layout(factor, stored.from_peft(file_.view(kAdapterPrefix + stored.name())));
}

StoredWeight Adapter::read(const Parameter& parameter) const {
  const bool is_expert_factor = parameter.is_of_experts() && !is_adaptable(parameter);
  if (is_expert_factor || file_.entries().contains(kAdapterPrefix + parameter.name)) return read_factor(parameter);
  const std::vector<int32_t>* tokens = tokens_in(parameter);
  if (tokens == nullptr) return base_(parameter);
  HostTensor table = converted(floats_of(parameter, base_(parameter)), DType::f32);
  replace_rows(table, *tokens, file_.view(rows_key(parameter)));
  return to_stored_layout(parameter, std::move(table));
}

void Adapter::merge_into(const Parameter& parameter, HostTensor& weight) const {
  if (!is_adaptable(parameter) || !config_.modules.contains(module_of(parameter))) return;
  const std::array factors = factors_of(parameter, config_);
  const HostTensor a = read_factor(factors[0]).to(DType::f32);
  const HostTensor b = read_factor(factors[1]).to(DType::f32);
  if (parameter.hidden == HiddenLayout::inputs_by_outputs) {
    add_products(weight, transposed(a), transposed(b), config_.scale, 1);
  } else {
    add_products(weight, b, a, config_.scale, parameter.matrices());
  }
}

}  // namespace whelp
