#include "train/config/settings.h"

#include <charconv>

#include "core/error.h"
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

UpdateRule update_rule(const Settings& settings) { return optimizer_choice(settings.optimizer).rule(settings); }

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
    refuse("min_lr ({}) must not be above lr ({}): lower --min-lr too", settings.min_lr, settings.lr);
  }
  if (settings.tokens_per_step() > kMaxTokensPerStep) {
    refuse("batch_size x grad_accum x context is {} tokens a step, and the limit is {}", settings.tokens_per_step(),
           kMaxTokensPerStep);
  }
  if (const auto share = validation_share(settings.val); share && !(*share >= 0 && *share < 1)) {
    refuse("val must be a share from 0 to below 1, or a path, not {}", *share);
  }
  check_rule(update_rule(settings));
}

}  // namespace

bool Settings::has_base() const { return !model.empty() && !is_preset(model); }

SettingValues overlay(SettingValues under, const SettingValues& over) {
  if (over.contains("steps")) under.erase("epochs");
  if (over.contains("epochs")) under.erase("steps");
  for (const auto& [name, value] : over) under[name] = value;
  return under;
}

std::string architecture_in(const SettingValues& values) {
  const auto named = values.find("architecture");
  return named != values.end() ? std::get<std::string>(named->second) : Settings{}.architecture;
}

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
  if (!values.contains("min_lr")) settings.min_lr = settings.lr / 10;
  if (!values.contains("lora_alpha")) settings.lora_alpha = 2 * static_cast<double>(settings.lora);
  derive_sizes(settings);
  check_agreement(settings);
  return settings;
}

Settings preset_settings(std::string_view name, const SettingValues& overrides) {
  const SettingValues preset = read_preset(name).values;
  const SettingValues given = check_settings(overrides);
  const std::string own = architecture_in(preset);
  if (architecture_in(given).starts_with(kDefinedPrefix)) {
    // GPT-2's presets are those that set nothing but what a definition takes.
    if (own != "gpt2")
      refuse("a definition takes its defaults from a preset of GPT-2, such as gpt2-tiny, not {}", name);
  } else if (given.contains("architecture") && architecture_in(given) != own) {
    refuse("architecture is {} in the preset {}, not {}: leave out one of them", own, name, architecture_in(given));
  }
  Settings settings = settings_from(overlay(preset_for(optimizer_in(overlay(preset, given)), preset), given));
  if (settings.model.empty()) settings.model = name;
  return settings;
}

int64_t preset_vocabulary(std::string_view name) { return read_preset(name).bench_vocabulary; }

std::optional<double> validation_share(std::string_view val) {
  double share = 0;
  const auto [end, error] = std::from_chars(val.data(), val.data() + val.size(), share);
  if (error != std::errc{} || end != val.data() + val.size()) return std::nullopt;
  return share;
}

StepConfig make_step_config(const Settings& settings, Precision precision) {
  PassShape shape{settings.batch_size, settings.context, precision.dtype};
  if (settings.carry_state) {
    shape.length = settings.chunk;
    shape.state = settings.state == "int8" ? StateForm::int8 : StateForm::f32;
  }
  return {.micro_batch = shape,
          .micro_batches = settings.grad_accum,
          .chunks = settings.context / shape.length,
          .checkpointing = {settings.recompute ? GradientCheckpointing::kAllBlocks : 0},
          .fp8 = precision.fp8,
          .max_norm = settings.clip,
          .rule = update_rule(settings),
          .weight_decay = static_cast<float>(settings.weight_decay),
          .decay_vectors = settings.decay_vectors,
          .loss_scaling = {settings.loss_scale, static_cast<int>(settings.loss_scale_interval)}};
}

}  // namespace whelp
