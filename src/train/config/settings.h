#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "whelp/options.h"
#include "whelp/settings.h"
#include "whelp/update_rules.h"

namespace whelp {

constexpr int64_t kMaxSteps = 1'000'000'000;
/// `tokenizer` is this and a number of tokens, for a vocabulary that is learned from the data.
constexpr std::string_view kLearnedPrefix = "bpe:";

/// `architecture` is this and a model_type, in a run that has a Definition.
constexpr std::string_view kDefinedPrefix = "defined:";

/// The model_type of the default family.
std::string default_architecture();

/// Everything that can be set about a run: a field for each setting that settings.inc declares.
struct Settings : DeviceChoice {
#define WHELP_GROUP(title)
#define WHELP_SETTING(type, field, initial, ...) type field{initial};
#define WHELP_DEVICE_SETTING(field, ...)
#include "train/config/settings.inc"

  /// Those that the model's family declares. One that is absent has its default.
  SettingValues family;

  [[nodiscard]] bool is_defined() const { return architecture.starts_with(kDefinedPrefix); }
  /// As against a preset, which starts from random weights.
  [[nodiscard]] bool has_base() const;
  [[nodiscard]] int64_t sequences_per_step() const { return batch_size * grad_accum; }
  [[nodiscard]] int64_t tokens_per_step() const { return sequences_per_step() * context; }
};

/// Lays checked values over others. `steps` and `epochs` displace each other.
SettingValues overlay(SettingValues under, const SettingValues& over);

/// The one that checked values name, or else the default.
std::string architecture_in(const SettingValues& values);

/// The fraction of the text that `val` holds out, unless it is a path.
std::optional<double> validation_share(std::string_view val);

}  // namespace whelp
