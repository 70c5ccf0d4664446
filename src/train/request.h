#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "train/settings.h"
#include "train/settings_file.h"
#include "train/training_data.h"

namespace whelp {

/// What a caller asks for, in layers: its own settings over its config file's, over a preset's or a resumed run's.
class Request {
 public:
  /// `stored` is the run.toml of the run to resume. Refuses settings that would make it another run.
  Request(const TrainOptions& options, std::optional<SettingsFile> stored);

  [[nodiscard]] const std::vector<std::filesystem::path>& data() const { return data_; }
  /// Good for opening the device and reading the data, about which presets say nothing.
  [[nodiscard]] const Settings& first_settings() const { return first_settings_; }

  /// Picks a preset if none was named, and turns epochs into steps. Refuses too little text, and a resumed run's
  /// other text.
  [[nodiscard]] Settings settle(const TrainingData& data, bool on_gpu, const NoticeCallback& on_notice) const;

 private:
  [[nodiscard]] std::string_view pick_preset(int64_t tokens, bool on_gpu, const NoticeCallback& on_notice) const;
  void check_continuation(const Settings& settings, const TrainingData& data, const NoticeCallback& on_notice) const;

  SettingValues given_;
  std::optional<SettingsFile> stored_;
  std::vector<std::filesystem::path> data_;
  Settings first_settings_;
};

}  // namespace whelp
