#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "train/base_model.h"
#include "train/run_folder.h"
#include "train/settings.h"
#include "train/settings_file.h"
#include "train/training_data.h"

namespace whelp {

/// What a caller asks for, in layers: its own settings over its config file's, over a base model's, over a preset's; or
/// over a resumed run's.
class Request {
 public:
  /// Refuses settings that would make the run to resume another run.
  Request(const TrainOptions& options, const RunFolder& folder);

  [[nodiscard]] const std::vector<std::filesystem::path>& data() const { return data_; }
  /// Null unless the run starts from a trained model.
  [[nodiscard]] const BaseModel* base() const { return base_ ? &*base_ : nullptr; }
  /// Good for opening the device and reading the data, in which an architecture's presets do not differ.
  [[nodiscard]] const Settings& first_settings() const { return first_settings_; }

  /// Picks a preset if none was named, and turns epochs into steps. Refuses too little text, and a resumed run's
  /// other text.
  [[nodiscard]] Settings settle(const TrainingData& data, bool on_gpu, const NoticeCallback& on_notice) const;

 private:
  Settings start_anew(const RunFolder& folder);
  Settings resume(const RunFolder& folder);
  [[nodiscard]] std::string_view pick_preset(int64_t tokens, bool on_gpu, const NoticeCallback& on_notice) const;
  void check_continuation(const Settings& settings, const TrainingData& data, const NoticeCallback& on_notice) const;

  SettingValues given_;
  std::optional<SettingsFile> stored_;
  std::optional<BaseModel> base_;
  /// The one under a new run's base model.
  std::string_view base_preset_;
  std::vector<std::filesystem::path> data_;
  Settings first_settings_;
};

}  // namespace whelp
