#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "train/config/settings.h"
#include "train/config/settings_file.h"
#include "train/records/run_folder.h"
#include "train/run/base_model.h"
#include "train/run/long_rows.h"
#include "train/run/run_spec.h"
#include "train/run/training_data.h"
#include "train/run/v1_migration.h"
#include "whelp/train.h"

namespace whelp {

/// What a caller asks for, in layers: its own settings over its config file's, over a base model's, over a preset's or
/// the defaults for fine-tuning; or over a resumed run's.
class RunRequest {
 public:
  /// Refuses settings that would make the run to resume another run.
  RunRequest(const TrainOptions& options, const RunFolder& folder, const HubCallbacks& hub);

  [[nodiscard]] const std::vector<std::filesystem::path>& data() const { return data_; }
  /// Null unless the run starts from a trained model.
  [[nodiscard]] const BaseModel* base() const { return base_ ? &*base_ : nullptr; }
  [[nodiscard]] BaseModel* base() { return base_ ? &*base_ : nullptr; }
  /// Good for opening the device and reading the data, in which an architecture's presets do not differ.
  [[nodiscard]] const Settings& first_settings() const { return first_settings_; }

  /// Valid as long as this is.
  [[nodiscard]] DataSource data_source();
  /// As run.toml holds it.
  [[nodiscard]] SettingsFile record(const RunSpec& spec, const TrainingData& data) const;

  /// Whether it gives a resumed run another value for a setting than the run had.
  [[nodiscard]] bool changes(const std::string& setting) const;
  /// Fine-tuning on a few rows wants to learn every one. If that changes first_settings(), the data must be read again.
  bool waive_validation(const TrainingData& data);

  /// Picks a preset if none was named, fits the defaults to the data, and turns epochs into steps. Refuses too little
  /// data, and a resumed run's other data or other base model.
  [[nodiscard]] RunSpec settle(const TrainingData& data, bool on_gpu, const FitsMemory& fits,
                               const NoticeCallback& on_notice) const;

  /// For the settled settings.
  [[nodiscard]] std::shared_ptr<const Architecture> architecture_for(const Settings& settings,
                                                                     int64_t vocabulary) const;

 private:
  [[nodiscard]] bool is_tuning() const { return base_ && !stored_ && base_preset_.empty(); }
  void name_definition();
  Settings start_anew(const RunFolder& folder, const HubCallbacks& hub);
  Settings resume(const RunFolder& folder, const HubCallbacks& hub);
  [[nodiscard]] std::string_view pick_preset(int64_t tokens, bool on_gpu, const NoticeCallback& on_notice) const;

  std::shared_ptr<const Definition> definition_;
  SettingValues given_;
  std::optional<SettingsFile> stored_;
  std::optional<BaseModel> base_;
  /// The one under a new run's base model, if that is a BDH.
  std::string_view base_preset_;
  std::vector<std::filesystem::path> data_;
  std::filesystem::path out_;
  std::optional<V1Migration> migration_;
  Settings first_settings_;
};

}  // namespace whelp
