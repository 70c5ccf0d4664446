#include "train/config/optimizer_settings.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"

namespace whelp {
namespace {

AdamWRule adamw_rule(const Settings& s) { return {s.beta1, s.beta2, s.epsilon, s.raw_epsilon}; }

std::vector<OptimizerChoice> make_choices() {
  // clang-format off
  return {
    {"adamw",
     {{"lr", 1e-3}, {"weight_decay", 0.1}, {"beta1", 0.9}, {"beta2", 0.999}, {"epsilon", 1e-8}, {"raw_epsilon", false}},
     [](const Settings& s) -> UpdateRule { return adamw_rule(s); }},
    // These two add the decay to the gradient, which 0.1 times the weights would drown.
    {"sgd",
     {{"lr", 0.3}, {"weight_decay", 0.0}, {"momentum", 0.9}, {"dampening", 0.0}, {"nesterov", false}},
     [](const Settings& s) -> UpdateRule { return SgdRule{s.momentum, s.dampening, s.nesterov}; }},
    {"adagrad",
     {{"lr", 0.03}, {"weight_decay", 0.0}, {"epsilon", 1e-10}},
     [](const Settings& s) -> UpdateRule { return AdagradRule{s.epsilon}; }},
    {"lamb",
     {{"lr", 0.01}, {"weight_decay", 0.1}, {"beta1", 0.9}, {"beta2", 0.999}, {"epsilon", 1e-6}},
     [](const Settings& s) -> UpdateRule { return LambRule{s.beta1, s.beta2, s.epsilon}; }},
    {"muon",
     {{"lr", 0.02}, {"weight_decay", 0.1}, {"momentum", 0.95}, {"nesterov", true}, {"ns_steps", int64_t{5}},
      {"adamw_lr", 1e-3}, {"beta1", 0.9}, {"beta2", 0.999}, {"epsilon", 1e-8}, {"raw_epsilon", false}},
     [](const Settings& s) -> UpdateRule {
       return MuonRule{s.momentum, s.nesterov, static_cast<int>(s.ns_steps), adamw_rule(s), s.adamw_lr / s.lr};
     }}};
  // clang-format on
}

std::vector<std::string_view> optimizers_with(const std::string& setting) {
  std::vector<std::string_view> names;
  for (const OptimizerChoice& choice : optimizer_choices()) {
    if (choice.defaults.contains(setting)) names.push_back(choice.name);
  }
  return names;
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

bool lacks(const OptimizerChoice& optimizer, const std::string& setting) {
  return !optimizer.defaults.contains(setting) && !optimizers_with(setting).empty();
}

void check_options(const OptimizerChoice& optimizer, const SettingValues& values) {
  for (const auto& [name, value] : values) {
    if (!lacks(optimizer, name)) continue;
    refuse("optimizer {} has no {}: leave it out, or choose --optimizer {}", optimizer.name, name,
           fmt::join(optimizers_with(name), " or "));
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
