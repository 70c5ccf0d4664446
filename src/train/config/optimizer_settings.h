#pragma once

#include <span>
#include <string>
#include <string_view>

#include "train/config/settings.h"

// Some settings belong to the optimizer: which of them a run has, and their defaults, depend on its choice. See
// Setting::optimizers.

namespace whelp {

struct OptimizerChoice {
  std::string_view name;
  /// Of each of those settings that it has.
  SettingValues defaults;
};

std::span<const OptimizerChoice> optimizer_choices();

/// The name has been checked.
const OptimizerChoice& optimizer_choice(std::string_view name);
/// The one that checked values name, or the default.
const OptimizerChoice& optimizer_in(const SettingValues& values);

UpdateRule update_rule(const Settings& settings);
LossScaling loss_scaling(const Settings& settings);

/// Whether a setting is only for other optimizers.
bool lacks(const OptimizerChoice& optimizer, const std::string& setting);

/// Refuses a value that is only for other optimizers, and says which.
void check_options(const OptimizerChoice& optimizer, const SettingValues& values);

/// A preset's values as they serve an optimizer. Those that were tuned for another one are left out.
SettingValues preset_for(const OptimizerChoice& optimizer, SettingValues preset);

}  // namespace whelp
