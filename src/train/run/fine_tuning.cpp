#include "train/run/fine_tuning.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.h"
#include "data/batches/split.h"
#include "train/config/optimizer_settings.h"
#include "train/config/resolve.h"

namespace whelp {
namespace {

/// AdamW's learning rates. A wider model takes a lower one: 3e-5 at a hidden size of 576, and 1e-5 at 2,048. With three
/// times that, SmolLM2 learns a few hundred chats by heart, and copies less well from its prompt.
constexpr double kFullLrTimesWidth = 0.02;
constexpr double kLoraLr = 5e-4;
constexpr double kMostTokenLrFactor = 100;

constexpr double kEpochs = 3;
/// Three epochs of a handful of rows teach nothing.
constexpr int64_t kLeastSteps = 40;
/// The batch grows with the data, as long as an epoch keeps this many steps.
constexpr int64_t kStepsPerEpoch = 64;
constexpr int64_t kLeastSequences = 4;
constexpr int64_t kMostTokensPerStep = 16'384;
/// A CPU is no faster on more at once, and each token's logits take up to 0.6 MB.
constexpr int64_t kMostTokensOnCpu = 2048;

constexpr int64_t kTextContext = 1024;
constexpr int64_t kContextStep = 16;
/// The loss of fewer is too noisy to choose a model by.
constexpr int64_t kLeastTrustedTokens = 1000;

double to_one_digit(double value) {
  const double units_in_one = std::pow(10, -std::floor(std::log10(value)));
  return std::round(value * units_in_one) / units_in_one;
}

int64_t power_of_two_within(int64_t limit) {
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(limit, 1))));
}

}  // namespace

Settings tuning_settings(const SettingValues& given) {
  const auto lora = given.find("lora");
  const bool is_lora = lora != given.end() && std::get<int64_t>(lora->second) > 0;
  const auto width = static_cast<double>(std::get<int64_t>(given.at("width")));
  // Every optimizer's learning rate for training from scratch shrinks as AdamW's does.
  const double usual = std::get<double>(optimizer_choice("adamw").defaults.at("lr"));
  const double factor = std::min((is_lora ? kLoraLr : kFullLrTimesWidth / width) / usual, 1.0);

  SettingValues defaults{{"weight_decay", 0.0}, {"sample_tokens", int64_t{64}}};
  for (const auto& [name, value] : optimizer_in(given).defaults) {
    if (name == "lr" || name == "adamw_lr") defaults[name] = to_one_digit(factor * std::get<double>(value));
  }
  return settings_from(overlay(defaults, given));
}

std::optional<float> token_lr_factor(const Settings& settings) {
  const double of_tables = settings.optimizer == "muon" ? settings.adamw_lr : settings.lr;
  if (of_tables >= kLoraLr) return std::nullopt;
  return static_cast<float>(std::min(kLoraLr / settings.lr, kMostTokenLrFactor));
}

bool is_a_few_rows(const TrainingData& data) {
  return data.has_rows() && kValidationFraction * static_cast<double>(data.training_tokens()) < kLeastTrustedTokens;
}

void tune_context(Settings& settings, const SettingValues& given, const TrainingData& data) {
  if (given.contains("context")) return;
  if (data.has_rows()) {
    settings.context = std::min(settings.context, round_up(data.longest_row(), kContextStep));
    return;
  }
  // What is held out must fill a window too.
  const double share = std::min(validation_share(settings.val).value_or(kValidationFraction), kValidationFraction);
  auto room = static_cast<int64_t>(share * static_cast<double>(data.training_tokens()));
  if (const std::optional<int64_t> separate = data.separate_text_tokens()) room = std::min(room, *separate - 1);
  settings.context = std::min({settings.context, kTextContext, std::max(power_of_two_within(room), kContextStep)});
}

void tune_steps(Settings& settings, const SettingValues& given, const DataSet& examples, bool on_gpu) {
  const Examples& training = *examples.training;
  if (!given.contains("batch_size")) {
    const int64_t wanted = std::max(power_of_two_within(training.sequences() / kStepsPerEpoch), kLeastSequences);
    const int64_t most = power_of_two_within(kMostTokensPerStep / settings.context);
    const int64_t per_step = std::min({wanted, most, std::max<int64_t>(training.sequences(), 1)});
    if (given.contains("grad_accum")) {
      settings.batch_size = ceil_div(per_step, settings.grad_accum);
    } else {
      settings.grad_accum = on_gpu ? 1 : ceil_div(per_step, power_of_two_within(kMostTokensOnCpu / settings.context));
      settings.batch_size = ceil_div(per_step, settings.grad_accum);
    }
  }
  if (!given.contains("steps") && !given.contains("epochs")) {
    settings.steps = kLeastSteps;
    if (kEpochs * training.steps_per_epoch(settings.sequences_per_step()) > kLeastSteps) settings.epochs = kEpochs;
  }
  if (!given.contains("keep") && !given.contains("val") && examples.validation->label_count() < kLeastTrustedTokens) {
    settings.keep = "last";
  }
}

void tune_intervals(Settings& settings, const SettingValues& given) {
  const auto set = [&](const char* name, int64_t& field, int64_t value) {
    if (!given.contains(name)) field = value;
  };
  const auto every = [&](int64_t parts, int64_t most) {
    return std::clamp<int64_t>(ceil_div(settings.steps, parts), 10, most);
  };
  const Settings usual;
  set("warmup", settings.warmup, std::min<int64_t>(ceil_div(settings.steps, 20), 100));
  set("eval_every", settings.eval_every, every(10, usual.eval_every));
  set("save_every", settings.save_every, every(5, usual.save_every));
  set("sample_every", settings.sample_every, every(2, usual.sample_every));
  // A validation then takes at most about a fifth of the time of the steps before it.
  set("eval_tokens", settings.eval_tokens,
      std::clamp(settings.eval_every * settings.tokens_per_step() / 2, kMostTokensPerStep, usual.eval_tokens));
}

}  // namespace whelp
