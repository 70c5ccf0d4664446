#pragma once

#include <string_view>

#include "train/config/settings.h"

// From the values that were given to a run's whole settings, and back.

namespace whelp {

/// Checked values over the defaults, some of which are the optimizer's. Refuses values that contradict each other.
Settings settings_from(const SettingValues& given);

/// A preset's settings, with any others on top, `model` too. Refuses an unknown preset, listing those that exist.
Settings preset_settings(std::string_view name, const SettingValues& overrides = {});
/// The number of tokens with which a preset is timed. On text, a model has its tokenizer's.
int64_t preset_vocabulary(std::string_view name);

/// The value of every setting that is set, but those of other optimizers and architectures.
SettingValues values_of(const Settings& settings);

}  // namespace whelp
