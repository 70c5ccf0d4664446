#pragma once

#include "train/config/settings.h"
#include "train/run/training_data.h"

// The defaults for fine-tuning. They are in the order in which they can be known, and each leaves
// alone what the caller has `given`.

namespace whelp {

/// Unless it is asked for: most rows are shorter, and a rare long one would make every step dear.
constexpr int64_t kLongestTuningContext = 2048;

/// All that needs no data. `given` includes the model's sizes.
Settings tuning_settings(const SettingValues& given);

/// See StepConfig. A token that was never learned has far to go, so it gets about LoRA's learning rate in a run
/// whose own is lower.
std::optional<float> token_lr_factor(const Settings& settings);

/// So few that a share of them would validate nothing.
bool is_a_few_rows(const TrainingData& data);
void tune_context(Settings& settings, const SettingValues& given, const TrainingData& data);
/// The batch, the length of the run and which model it keeps.
void tune_steps(Settings& settings, const SettingValues& given, const DataSet& examples, bool on_gpu);
/// Once epochs have become steps.
void tune_intervals(Settings& settings, const SettingValues& given);

}  // namespace whelp
