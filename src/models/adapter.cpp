#include "models/adapter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/json.h"
#include "formats/messages.h"
#include "models/config_values.h"
#include "models/passes.h"
#include "models/stored_weights.h"
#include "models/weights.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Modules = std::set<std::string>;

/// Those that are read, those that choose modules, and those that matter only to PEFT's own training. Each variant of
/// LoRA has a setting of its own, so any other must be off.
constexpr auto kKnownSettings = std::to_array<std::string_view>({"peft_type",
                                                                 "task_type",
                                                                 "base_model_name_or_path",
                                                                 "revision",
                                                                 "r",
                                                                 "lora_alpha",
                                                                 "use_rslora",
                                                                 "bias",
                                                                 "init_lora_weights",
                                                                 "target_modules",
                                                                 "exclude_modules",
                                                                 "layers_to_transform",
                                                                 "layers_pattern",
                                                                 "fan_in_fan_out",
                                                                 "lora_dropout",
                                                                 "inference_mode",
                                                                 "auto_mapping",
                                                                 "peft_version",
                                                                 "megatron_core",
                                                                 "qalora_group_size",
                                                                 "eva_config",
                                                                 "runtime_config",
                                                                 "ensure_weight_tying"});

void refuse_variants(const json& file) {
  if (const json& type = member(file, "peft_type"); type != "LORA") {
    refuse("peft_type is {}, but whelp reads only \"LORA\"", excerpt(type));
  }
  expect_setting(file, "task_type", {"CAUSAL_LM", nullptr});
  expect_setting(file, "bias", {"none"});
  // The others, such as PiSSA, change the base model's weights as well.
  expect_setting(file, "init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});
  for (const auto& item : file.items()) {
    const bool is_off = item.value().empty() || item.value() == false;
    if (is_off || std::ranges::find(kKnownSettings, item.key()) != kKnownSettings.end()) continue;
    refuse("{} is {}, but whelp computes only plain LoRA; merge the adapter with PEFT's merge_and_unload()",
           quote(item.key()), excerpt(item.value()));
  }
}

fs::path find_weights(const fs::path& folder) {
  std::error_code error;
  if (!fs::exists(folder / kAdapterWeightsFile, error) && fs::exists(folder / "adapter_model.bin", error)) {
    refuse("{} holds its adapter as a pickle, which is never loaded because it can run code; save it as {}",
           quote_path(folder), kAdapterWeightsFile);
  }
  return folder / kAdapterWeightsFile;
}

/// PEFT saves the modules that its settings chose, so the keys tell them whatever the settings' form.
Modules modules_in(const SafetensorsFile& file) {
  Modules modules;
  for (const auto& [key, entry] : file.entries()) {
    std::string_view name = key;
    const bool prefixed = name.starts_with(kAdapterPrefix);
    if (prefixed) name.remove_prefix(std::string_view(kAdapterPrefix).size());
    if (!prefixed || !(name.ends_with(kLoraA) || name.ends_with(kLoraB))) {
      refuse("{} has a tensor {}, but whelp reads only the lora_A and lora_B of matrices in the blocks",
             quote_path(file.path()), quote(key));
    }
    modules.emplace(name.substr(0, name.size() - kLoraA.size()));
  }
  if (modules.empty()) refuse("{} has no tensors", quote_path(file.path()));
  return modules;
}

void check_targets(const json& targets, const Modules& modules) {
  if (!targets.is_array()) return;
  Modules list;
  for (const json& target : targets) {
    if (!target.is_string()) refuse("target_modules cannot hold {}", excerpt(target));
    list.insert(target.get<std::string>());
  }
  for (const std::string& module : modules) {
    if (!is_listed(module, list))
      refuse("target_modules leaves out {}, which {} has", quote(module), kAdapterWeightsFile);
  }
}

/// Short names, as in "q_proj", if they choose the same modules.
Modules targets_of(const Lora& model, std::span<const Parameter> base_parameters) {
  const Modules& modules = model.config().modules;
  Modules short_names;
  for (const std::string& module : modules) short_names.insert(module.substr(module.rfind('.') + 1));
  const bool same = std::ranges::all_of(base_parameters, [&](const Parameter& parameter) {
    return is_listed(module_of(parameter), short_names) == modules.contains(module_of(parameter));
  });
  return same ? short_names : modules;
}

}  // namespace

json adapter_config_json(const Lora& model, const std::string& base) {
  const std::vector<Parameter> parameters = parameters_of(model.base());
  const bool fan_in_fan_out =
      std::ranges::find(parameters, HiddenLayout::inputs_by_outputs, &Parameter::hidden) != parameters.end();
  const size_t at = fs::path(base).is_absolute() ? std::string::npos : base.find('@');
  const double alpha = shortest(model.config().scale * static_cast<float>(model.config().rank));
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"base_model_name_or_path", base.substr(0, at)},
          {"revision", at == std::string::npos ? json() : json(base.substr(at + 1))},
          {"r", model.config().rank},
          {"lora_alpha", alpha == std::round(alpha) ? json(std::llround(alpha)) : json(alpha)},
          {"lora_dropout", 0.0},
          {"target_modules", targets_of(model, parameters)},
          {"fan_in_fan_out", fan_in_fan_out},
          {"bias", "none"},
          {"inference_mode", true}};
}

bool Adapter::is_in(const fs::path& folder) {
  std::error_code error;
  return fs::exists(folder / kAdapterConfigFile, error);
}

Adapter::Adapter(const fs::path& folder) : weights_(find_weights(folder)) {
  const json file = read_json_object(folder / kAdapterConfigFile);
  try {
    read_settings(file);
  } catch (const InputError& error) {
    refuse("{}: {}", quote_path(folder / kAdapterConfigFile), error.what());
  }
}

void Adapter::read_settings(const json& file) {
  refuse_variants(file);
  const json& base = member(file, "base_model_name_or_path");
  if (base.is_string()) base_ = base.get<std::string>();
  if (base_.empty()) refuse("base_model_name_or_path is {}; set it to the base model's folder or name", excerpt(base));
  std::error_code error;
  if (const json& revision = member(file, "revision"); revision.is_string() && !fs::exists(base_, error)) {
    base_ += "@" + revision.get<std::string>();
  }

  constexpr int kPeftDefault = 8;
  config_.rank = read_size(file, "r", kPeftDefault);
  check_range("r", config_.rank, std::numeric_limits<int>::max());
  const auto rank = static_cast<double>(config_.rank);
  const double alpha = read_number(file, "lora_alpha", kPeftDefault);
  if (std::abs(alpha) > std::numeric_limits<float>::max()) refuse("lora_alpha cannot be {}", alpha);
  config_.scale = static_cast<float>(alpha / (read_flag(file, "use_rslora", false) ? std::sqrt(rank) : rank));
  config_.modules = modules_in(weights_);
  check_targets(member(file, "target_modules"), config_.modules);
}

std::shared_ptr<const Lora> Adapter::applied_to(std::shared_ptr<const Architecture> model) const {
  try {
    auto lora = std::make_shared<const Lora>(std::move(model), config_);
    for (const Parameter& parameter : parameters_of(*lora)) {
      if (!parameter.trainable) continue;
      check_stored_type(weights_, kAdapterPrefix + parameter.name, parameter.shape, kAdapterConfigFile);
    }
    return lora;
  } catch (const InputError& error) {
    refuse("the adapter in {} does not fit its base {}: {}", quote_path(weights_.path().parent_path()), quote(base_),
           error.what());
  }
}

bool Adapter::has(const Parameter& parameter) const {
  return weights_.entries().contains(kAdapterPrefix + parameter.name);
}

TensorView Adapter::view(const Parameter& parameter) const { return weights_.view(kAdapterPrefix + parameter.name); }

void Adapter::merge_into(const Parameter& parameter, HostTensor& weight) const {
  const std::string module = module_of(parameter);
  if (parameter.hidden == HiddenLayout::none || !config_.modules.contains(module)) return;
  const auto factor = [&](std::string_view suffix) {
    return weights_.read(kAdapterPrefix + module + std::string(suffix)).to(DType::f32);
  };
  // The term is left · right: B · A, or for a matrix of inputs by outputs Aᵀ · Bᵀ.
  const bool flipped = parameter.hidden == HiddenLayout::inputs_by_outputs;
  const HostTensor left = flipped ? transposed(factor(kLoraA)) : factor(kLoraB);
  const HostTensor right = flipped ? transposed(factor(kLoraB)) : factor(kLoraA);
  const int64_t columns = weight.type.columns();
  std::vector<float> term(columns);
  for (int64_t row = 0; row < weight.type.rows(); ++row) {
    std::ranges::fill(term, 0.0F);
    for (int64_t k = 0; k < config_.rank; ++k) {
      const float share = left.as<float>()[row * config_.rank + k];
      const std::span direction = right.as<float>().subspan(k * columns, columns);
      for (int64_t c = 0; c < columns; ++c) term[c] += share * direction[c];
    }
    const std::span target = weight.as<float>().subspan(row * columns, columns);
    for (int64_t c = 0; c < columns; ++c) target[c] += config_.scale * term[c];
  }
}

}  // namespace whelp
