#include "weights/adapter_settings.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"
#include "weights/expert_factors.h"

namespace whelp {
namespace {

using nlohmann::json;
using Modules = std::set<std::string>;

/// When PEFT fuses gate_proj and up_proj, it doubles their rank and alpha under this pattern.
constexpr const char* kFusedPattern = R"(.*\.gate_up_proj)";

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
                                                                 "target_parameters",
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
                                                                 "ensure_weight_tying",
                                                                 kTokensSetting});

Modules list_in(const json& file, const char* setting) {
  Modules list;
  for (const json& target : member(file, setting)) {
    if (!target.is_string()) refuse("{} cannot hold {}", setting, excerpt(target));
    list.insert(target.get<std::string>());
  }
  return list;
}

/// whelp's names for the modules that have tensors. Refuses one that the settings do not choose.
Modules adapted_modules(const json& file, const Modules& stored) {
  const Modules parameters = list_in(file, "target_parameters");
  for (const std::string& target : parameters) {
    if (target.ends_with("gate_up_proj") || target.ends_with("down_proj") || target.ends_with("gate.weight")) continue;
    refuse("target_parameters has {}, but whelp reads that setting only for experts and routers", quote(target));
  }
  const bool lists_modules = member(file, "target_modules").is_array();
  const Modules targets = lists_modules ? list_in(file, "target_modules") : Modules{};
  Modules modules;
  for (const std::string& module : stored) {
    const std::optional<std::string> experts = wrapped_by(module, parameters);
    if (!experts && !is_listed(module + ".weight", parameters) && lists_modules && !is_listed(module, targets)) {
      refuse("target_modules leaves out {}, which has tensors", quote(module));
    }
    modules.insert(experts.value_or(module));
  }
  return modules;
}

float scale_of(const json& file, double alpha, int64_t rank) {
  if (std::abs(alpha) > std::numeric_limits<float>::max()) refuse("lora_alpha cannot be {}", alpha);
  const auto divisor = static_cast<double>(rank);
  return static_cast<float>(alpha / (read_flag(file, "use_rslora", false) ? std::sqrt(divisor) : divisor));
}

/// See kFusedPattern.
void read_fused_rank(const json& file, double alpha, LoraConfig& config) {
  const int64_t rank = read_size(member(file, "rank_pattern"), kFusedPattern, config.rank);
  const float scale = scale_of(file, read_number(member(file, "alpha_pattern"), kFusedPattern, alpha), rank);
  for (const std::string& module : config.modules) {
    if (!module.ends_with(".gate_up_proj")) continue;
    if (scale != config.scale) {
      refuse("rank_pattern and alpha_pattern give gate_up_proj a scale of its own, and whelp has one for all modules");
    }
    config.other_ranks[module] = rank;
  }
}

/// PEFT has named its version since 0.18, and changed the layout in 0.19.1.
bool swaps_expert_factors(const json& version) {
  if (!version.is_string()) return true;
  const auto& name = version.get_ref<const std::string&>();
  return name.starts_with("0.18.") || name.starts_with("0.19.0");
}

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

/// Short names, as in "q_proj", if they choose the same modules. PEFT would take the name of a part of the experts'
/// matrices for theirs too.
Modules short_targets(const Modules& modules, std::span<const Parameter> base_parameters) {
  Modules names;
  for (const std::string& module : modules) names.insert(last_part(module));
  const bool same = std::ranges::all_of(base_parameters, [&](const Parameter& parameter) {
    return is_listed(module_of(parameter), names) == modules.contains(module_of(parameter)) &&
           std::ranges::none_of(parameter.experts.parts, [&](const std::string& part) { return names.contains(part); });
  });
  return same ? names : modules;
}

}  // namespace

void refuse_variants(const json& file) {
  if (const json& type = member(file, "peft_type"); type != "LORA") {
    refuse("peft_type is {}, but whelp reads only \"LORA\"", excerpt(type));
  }
  expect_setting(file, "task_type", {"CAUSAL_LM", nullptr});
  expect_setting(file, "bias", {"none"});
  // The others, such as PiSSA, change the base model's weights as well.
  expect_setting(file, "init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});
  for (const auto& item : file.items()) {
    const bool is_pattern = item.key() == "rank_pattern" || item.key() == "alpha_pattern";
    if (is_pattern && item.value().size() == 1 && item.value().contains(kFusedPattern)) continue;
    const bool is_off = item.value().empty() || item.value() == false;
    if (is_off || std::ranges::find(kKnownSettings, item.key()) != kKnownSettings.end()) continue;
    refuse("{} is {}, but whelp computes only plain LoRA; merge the adapter with PEFT's merge_and_unload()",
           quote(item.key()), excerpt(item.value()));
  }
}

LoraConfig read_lora(const json& file, const Modules& stored) {
  constexpr int kPeftDefault = 8;
  LoraConfig config{.rank = read_size(file, "r", kPeftDefault)};
  check_range("r", config.rank, std::numeric_limits<int>::max());
  const double alpha = read_number(file, "lora_alpha", kPeftDefault);
  config.scale = scale_of(file, alpha, config.rank);
  config.modules = adapted_modules(file, stored);
  read_fused_rank(file, alpha, config);
  config.swaps_expert_factors = swaps_expert_factors(member(file, "peft_version"));
  return config;
}

void describe_targets(json& config, const LoraConfig& lora, std::span<const Parameter> base_parameters) {
  Modules modules = lora.modules;
  for (const Parameter& parameter : base_parameters) {
    if ((parameter.is_of_experts() || parameter.is_router) && modules.erase(module_of(parameter)) > 0) {
      config["target_parameters"].push_back(parameter.name);
      config["peft_version"] = lora.swaps_expert_factors ? "0.18.0" : "0.19.1";
    }
  }
  config["target_modules"] = short_targets(modules, base_parameters);
}

}  // namespace whelp
