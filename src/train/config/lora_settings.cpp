#include "train/config/lora_settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "train/config/architecture_settings.h"

namespace whelp {
namespace {

/// Commas and spaces part them.
std::vector<std::string> names_in(std::string list) {
  std::ranges::replace(list, ' ', ',');
  std::vector<std::string> names;
  for (const auto name : std::views::split(list, ',')) {
    if (!name.empty()) names.emplace_back(name.begin(), name.end());
  }
  return names;
}

}  // namespace

void check_lora(const Settings& settings) {
  if (settings.lora == 0) {
    for (const auto& [name, is_set] : {std::pair{"lora_alpha", settings.lora_alpha > 0},
                                       {"lora_modules", !settings.lora_modules.empty()},
                                       {"lora_layout", !settings.lora_layout.empty()}}) {
      if (!is_set) continue;
      refuse("{} does nothing without {}: add that, or leave it out", name, option("lora", Placeholder{"RANK"}));
    }
    return;
  }
  if (const Family family = family_of(settings); !family.takes_lora) {
    refuse("the model is a {}, which takes no lora: leave it out", family.title);
  }
  if (!settings.has_base()) {
    refuse(
        "lora adapts a trained model, and a preset starts from random weights: give {} a folder, a GGUF file or a "
        "name on the hub, or leave out {}",
        option("model"), option("lora"));
  }
}

std::optional<DType> frozen_dtype(DType stored, Precision precision, const DeviceInfo& device) {
  if (precision.fp8) return DType::e4m3;
  // Every device can widen bf16.
  if (stored == DType::bf16 || std::ranges::count(device.precisions, stored) > 0) return stored;
  return std::nullopt;
}

LoraConfig lora_config(const Settings& settings, const Architecture& model, std::optional<DType> frozen_dtype) {
  LoraConfig config{.rank = settings.lora,
                    .scale = static_cast<float>(settings.lora_alpha / static_cast<double>(settings.lora)),
                    .frozen_dtype = frozen_dtype,
                    .swaps_expert_factors = settings.lora_layout == "peft-0.18"};
  if (settings.lora_modules == "all-linear") return config;

  std::vector<std::string> modules;
  std::set<std::string> short_names;
  for (const Parameter& parameter : parameters_of(model)) {
    if (!is_adaptable(parameter)) continue;
    const std::string& module = modules.emplace_back(module_of(parameter));
    short_names.insert(module.substr(module.rfind('.') + 1));
  }
  const std::vector<std::string> targets = names_in(settings.lora_modules);
  if (targets.empty() && !settings.lora_modules.empty()) {
    refuse("lora_modules names no matrix; choose among {}, or leave it out", fmt::join(short_names, ", "));
  }
  for (const std::string& target : targets) {
    auto found = modules | std::views::filter([&](const std::string& module) { return is_listed(module, {target}); });
    if (found.empty()) {
      refuse("lora_modules: the model's blocks have no matrix {}; choose among {}", quote(target),
             fmt::join(short_names, ", "));
    }
    config.modules.insert(found.begin(), found.end());
  }
  return config;
}

}  // namespace whelp
