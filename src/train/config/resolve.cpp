#include "train/config/resolve.h"

#include <charconv>

#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "optim/optimizer.h"
#include "text/tokenizer.h"
#include "train/config/architecture_settings.h"
#include "train/config/lora_settings.h"
#include "train/config/optimizer_settings.h"
#include "train/config/settings_file.h"
#include "train/config/settings_table.h"

namespace whelp {
namespace {

/// A step's batch is made whole on the host, at 12 bytes a token.
constexpr int64_t kMaxTokensPerStep = int64_t{1} << 26;

void check_tokenizer(std::string_view name) {
  if (name == "char" || name == "byte") return;
  int64_t size = 0;
  const char* end = name.data() + name.size();
  if (name.starts_with(kLearnedPrefix) && std::from_chars(name.data() + kLearnedPrefix.size(), end, size).ptr == end &&
      size >= kMinLearnedTokens && size <= kMaxLearnedTokens) {
    return;
  }
  refuse("tokenizer must be char, byte, or bpe:N with N from {} to {}, not {}", kMinLearnedTokens, kMaxLearnedTokens,
         quote(name));
}

void check_agreement(const Settings& settings) {
  check_architecture(settings);
  check_lora(settings);
  if (!settings.has_base()) check_tokenizer(settings.tokenizer);
  if (settings.min_lr > settings.lr && settings.schedule != "constant") {
    refuse("min_lr ({}) must not be above lr ({}): lower {} too", settings.min_lr, settings.lr, option("min_lr"));
  }
  if (settings.tokens_per_step() > kMaxTokensPerStep) {
    refuse("batch_size x grad_accum x context is {} tokens a step, and the limit is {}", settings.tokens_per_step(),
           kMaxTokensPerStep);
  }
  if (const auto share = validation_share(settings.val); share && !(*share >= 0 && *share < 1)) {
    refuse("val must be a fraction from 0 to below 1, or a path, not {}", *share);
  }
  check_rule(update_rule(settings));
}

}  // namespace

Settings settings_from(const SettingValues& given) {
  const OptimizerChoice& optimizer = optimizer_in(given);
  check_options(optimizer, given);
  const SettingValues values = overlay(optimizer.defaults, given);
  Settings settings;
  for (const Setting& setting : settings_table()) {
    if (const auto found = values.find(std::string(setting.name)); found != values.end()) {
      setting.set(settings, found->second);
    }
  }
  for (const Setting& setting : settings_table()) {
    if (setting.derived && !values.contains(std::string(setting.name))) {
      setting.set(settings, setting.derived(settings));
    }
  }
  derive_sizes(settings);
  check_agreement(settings);
  return settings;
}

Settings preset_settings(std::string_view name, const SettingValues& overrides) {
  const SettingValues preset = read_preset(name).values;
  const SettingValues given = check_settings(overrides);
  if (given.contains("architecture")) check_preset_suits(name, architecture_in(preset), architecture_in(given));
  Settings settings = settings_from(overlay(preset_for(optimizer_in(overlay(preset, given)), preset), given));
  if (settings.model.empty()) settings.model = name;
  return settings;
}

int64_t preset_vocabulary(std::string_view name) { return read_preset(name).bench_vocabulary; }

SettingValues values_of(const Settings& settings) {
  const OptimizerChoice& optimizer = optimizer_choice(settings.optimizer);
  SettingValues values;
  for (const Setting& setting : settings_table()) {
    if (is_foreign(setting.name, settings) || lacks(optimizer, std::string(setting.name))) continue;
    if (const SettingValue value = setting.get(settings); setting.accepts(value)) values.emplace(setting.name, value);
  }
  values.erase(settings.epochs > 0 ? "steps" : "epochs");
  return values;
}

}  // namespace whelp
