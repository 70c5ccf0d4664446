#include "train/config/optimizer_settings.h"

#include <algorithm>

#include "core/error.h"
#include "core/mentions.h"
#include "train/config/settings_table.h"

namespace whelp {
namespace {

std::vector<OptimizerChoice> make_choices() {
  std::vector<OptimizerChoice> choices;
  for (const std::string_view name : find_setting("optimizer")->choices) {
    SettingValues defaults;
    for (const Setting& setting : settings_table()) {
      const auto own = std::ranges::find(setting.optimizers, name, &Setting::OptimizerDefault::optimizer);
      if (own != setting.optimizers.end()) defaults.emplace(setting.name, own->value.value_or(setting.initial));
    }
    choices.push_back({name, std::move(defaults)});
  }
  return choices;
}

}  // namespace

std::span<const OptimizerChoice> optimizer_choices() {
  static const std::vector<OptimizerChoice> choices = make_choices();
  return choices;
}

const OptimizerChoice& optimizer_choice(std::string_view name) {
  const auto found = std::ranges::find(optimizer_choices(), name, &OptimizerChoice::name);
  if (found == optimizer_choices().end()) fail("there is no optimizer {}", name);
  return *found;
}

const OptimizerChoice& optimizer_in(const SettingValues& values) {
  const auto named = values.find("optimizer");
  return optimizer_choice(named != values.end() ? std::get<std::string>(named->second) : Settings{}.optimizer);
}

UpdateRule update_rule(const Settings& settings) {
  const AdamWRule adamw{settings.beta1, settings.beta2, settings.epsilon, settings.raw_epsilon};
  if (settings.optimizer == "adamw") return adamw;
  if (settings.optimizer == "sgd") return SgdRule{settings.momentum, settings.dampening, settings.nesterov};
  if (settings.optimizer == "adagrad") return AdagradRule{settings.epsilon};
  if (settings.optimizer == "lamb") return LambRule{settings.beta1, settings.beta2, settings.epsilon};
  if (settings.optimizer != "muon") fail("the optimizer {} has no update rule", settings.optimizer);
  return MuonRule{settings.momentum, settings.nesterov, static_cast<int>(settings.ns_steps), adamw,
                  settings.adamw_lr / settings.lr};
}

LossScaling loss_scaling(const Settings& settings) {
  return {settings.loss_scale, static_cast<int>(settings.loss_scale_interval)};
}

bool lacks(const OptimizerChoice& optimizer, const std::string& setting) {
  const Setting* declared = find_setting(setting);
  return declared != nullptr && !declared->optimizers.empty() && !optimizer.defaults.contains(setting);
}

void check_options(const OptimizerChoice& optimizer, const SettingValues& values) {
  for (const auto& [name, value] : values) {
    if (!lacks(optimizer, name)) continue;
    const std::span others = find_setting(name)->optimizers;
    Phrase choices = option("optimizer", others.front().optimizer);
    for (const Setting::OptimizerDefault& other : others.subspan(1)) choices += phrase(" or {}", other.optimizer);
    refuse("optimizer {} has no {}: leave it out, or choose {}", optimizer.name, name, choices);
  }
}

SettingValues preset_for(const OptimizerChoice& optimizer, SettingValues preset) {
  const OptimizerChoice& own = optimizer_in(preset);
  if (&own == &optimizer) return preset;
  if (own.name == "adamw" && optimizer.name == "muon" && preset.contains("lr")) preset["adamw_lr"] = preset["lr"];
  preset.erase("min_lr");
  for (const auto& [name, value] : own.defaults) {
    // The betas suit the size of the batch, whichever rule averages with them.
    if (!name.starts_with("beta") || lacks(optimizer, name)) preset.erase(name);
  }
  return preset;
}

}  // namespace whelp
