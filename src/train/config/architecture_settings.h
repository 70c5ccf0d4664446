#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "models/architecture.h"
#include "models/families/bdh.h"
#include "train/config/settings.h"
#include "whelp/definition.h"

// Between a run's settings and its model.

namespace whelp {

/// The groups of the settings that only one architecture has.
constexpr std::string_view kLlamaGroup = "Llama";
constexpr std::string_view kBdhGroup = "BDH";

/// Whether a group of settings is another architecture's.
bool is_foreign_group(std::string_view group, const Settings& settings);

/// Refuses sizes that make no model, and settings that would do nothing for this one.
void check_architecture(const Settings& settings);

/// Fills in the unset sizes that follow from others. Refuses a context that no chunk of a usual size divides.
void derive_sizes(Settings& settings);

/// The value of the setting `architecture`.
std::string architecture_name(const Definition& definition);

/// A definition is needed if the settings name one.
std::unique_ptr<Architecture> make_architecture(const Settings& settings, int64_t vocabulary,
                                                const std::shared_ptr<const Definition>& definition = {});

/// The settings that give a model's low-bit formats; none for floats.
SettingValues low_bit_values(const BdhConfig& config);

/// As in "ternary weights, int8 activations"; empty for floats.
std::string describe_low_bits(const Settings& settings);
/// As in "GPT-2: 4 layers, width 128, context 64".
std::string describe_architecture(const Settings& settings);

}  // namespace whelp
