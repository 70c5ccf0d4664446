#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "train/config/settings_file.h"
#include "train/run/run_spec.h"
#include "train/run/training_data.h"

// What keeps a resumed run the run that was stored. Each check refuses what would make it another.

namespace whelp {

/// A run records the commit that a name on the hub stood for, and the name still means that commit.
bool names_same_snapshot(const std::string& given, const std::string& stored);

/// The paths that the run trains on, if they can be read again.
std::vector<std::filesystem::path> stored_data(const SettingsFile& stored);

/// Settings that do not change the result may differ.
void check_same_settings(const SettingValues& given, const Settings& stored);
/// The data, LoRA's base model and a definition. `expected` is the stored run's fingerprint.
void check_same_inputs(const RunSpec& spec, const TrainingData& data, const std::string& expected);
/// A run may grow.
void check_length(const Settings& settings, const SettingsFile& stored, const NoticeCallback& on_notice);

}  // namespace whelp
