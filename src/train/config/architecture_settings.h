#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "models/architecture.h"
#include "train/config/settings.h"
#include "whelp/definition.h"

// Between a run's settings and its model's family.

namespace whelp {

/// By a checked value of the setting `architecture`. That of a definition says what a run may set, but reads no model.
Family family_named(std::string_view architecture);
inline Family family_of(const Settings& settings) { return family_named(settings.architecture); }

/// The value of the setting `architecture`.
std::string architecture_name(const Family& family);

/// Whether the presets and settings of `other` serve an architecture too, as Llama's serve Qwen3.
bool is_kind_of(std::string_view architecture, std::string_view other);
/// Refuses an architecture that cannot take its defaults from a preset, which is of the architecture `own`.
void check_preset_suits(std::string_view preset, std::string_view own, std::string_view architecture);

/// Whether only other families have a setting.
bool is_foreign(std::string_view setting, const Settings& settings);

/// Whether they include a size of the model, such as its layers.
bool has_sizes(const SettingValues& values);

/// Fills in the unset sizes that follow from others. Refuses a context that no chunk of a usual size divides.
void derive_sizes(Settings& settings);
/// Refuses sizes that make no model, and settings that would do nothing for this one.
void check_architecture(const Settings& settings);

/// What a family is told of a run; see Family::derive_settings.
SettingValues model_settings(const Settings& settings);

/// From scratch. A definition is needed if the settings name one.
std::shared_ptr<const Architecture> make_architecture(const Settings& settings, int64_t vocabulary,
                                                      const std::shared_ptr<const Definition>& definition = {});

/// As in "ternary weights, int8 activations"; empty for floats.
std::string describe_low_bits(const Settings& settings);
/// As in "GPT-2: 4 layers, width 128, context 64".
std::string describe_architecture(const Settings& settings);

}  // namespace whelp
