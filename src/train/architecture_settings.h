#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "models/architecture.h"
#include "models/bdh.h"
#include "train/settings.h"

// Between a run's settings and its model.

namespace whelp {

/// The group of the settings that no other architecture has.
constexpr std::string_view kBdhGroup = "BDH";

/// Refuses sizes that make no model, and settings that would do nothing for this one.
void check_architecture(const Settings& settings);

/// The longest chunk of a usual size that divides the context. Refuses a context that has none.
int64_t default_chunk(int64_t context);

std::unique_ptr<Architecture> make_architecture(const Settings& settings, int64_t vocabulary);

/// The settings that give a model's low-bit formats; none for floats.
SettingValues low_bit_values(const BdhConfig& config);

/// As in "ternary weights, int8 activations"; empty for floats.
std::string describe_low_bits(const Settings& settings);
/// As in "GPT-2: 4 layers, width 128, context 64".
std::string describe_architecture(const Settings& settings);

}  // namespace whelp
