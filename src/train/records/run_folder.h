#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "io/files.h"
#include "train/config/settings_file.h"
#include "train/records/checkpoint.h"
#include "whelp/options.h"

namespace whelp {

/// A run's folder. run.toml is the first file in it, and marks it as a run's.
class RunFolder {
 public:
  /// Touches nothing.
  explicit RunFolder(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path template_path() const { return path_ / "chat_template.jinja"; }
  [[nodiscard]] std::filesystem::path metrics_path() const { return path_ / "metrics.jsonl"; }
  [[nodiscard]] std::filesystem::path chart_path() const { return path_ / "loss.svg"; }
  [[nodiscard]] std::filesystem::path checkpoint_path(int64_t step) const;

  /// Locks the folder, if it exists. Refuses one that is in use, or that holds anything but a run to resume.
  void claim(bool resume);

  [[nodiscard]] std::optional<SettingsFile> stored_settings() const;
  [[nodiscard]] bool has_checkpoints() const { return !checkpoint_steps().empty(); }
  /// Passes over damaged ones, with a notice, and refuses if all are.
  [[nodiscard]] std::optional<Checkpoint> newest_checkpoint(const NoticeCallback& on_notice) const;

  /// After claim: creates the folder if need be, clears away what a killed process left, and writes run.toml.
  void begin(const SettingsFile& settings);

  /// Removes every checkpoint but this step's and the one before it.
  void prune_checkpoints(int64_t step) const;

 private:
  [[nodiscard]] std::filesystem::path settings_path() const { return path_ / "run.toml"; }
  [[nodiscard]] std::filesystem::path checkpoints_folder() const { return path_ / "checkpoints"; }
  /// Newest first.
  [[nodiscard]] std::vector<int64_t> checkpoint_steps() const;

  std::filesystem::path path_;
  std::optional<FileLock> lock_;
};

}  // namespace whelp
