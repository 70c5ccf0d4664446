#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "train/records/run_folder.h"
#include "train/run/base_model.h"
#include "train/run/run_spec.h"
#include "train/run/training_data.h"

namespace whelp {

/// Resumes a run that began with version 1 of run.toml. That version read rows by other rules, held out every tenth,
/// and knew its data only by the tokens that those rules gave. Rows that still give those tokens keep their split, so
/// that validation stays on rows that were never trained on. Others are recognised, and go on under today's rules.
class V1Migration {
 public:
  /// It stays so once the run has been migrated, if its data is not read as it was, or not as a new run reads it.
  static bool is_needed(const SettingsFile& stored);

  /// Brings `stored` up to date, and the tokenizer of `base`, which may be null. The run now reads `data` and `val`.
  V1Migration(SettingsFile& stored, const RunFolder& folder, std::span<const std::filesystem::path> data,
              const std::string& val, BaseModel* base);

  /// Has the data read with the run's own vocabulary, and recognised as it is read. This outlives the data.
  void adapt(DataSource& source);

  // Once the data has been read.

  /// Gives the spec its former fingerprint, and returns the one that it must have now.
  std::string migrate(RunSpec& spec, const TrainingData& data, const NoticeCallback& on_notice) const;
  /// The context was fitted to rows that may have been shorter, as prompts are without their template.
  void refit_context(Settings& settings, const TrainingData& data, int64_t positions,
                     const NoticeCallback& on_notice) const;
  /// An epoch may have had more steps when the run began.
  void keep_length(RunSpec& spec) const;

 private:
  /// Whether version 1's rules give the run's tokens, or no file has changed since it read them.
  [[nodiscard]] bool began_with(const TrainingData& data, const ReadCorpora& corpora) const;

  const SettingsFile& stored_;
  /// When the run last read the paths that it is given now. Nothing if it read others.
  std::optional<std::chrono::system_clock::time_point> read_at_;
  /// The one that it had, although it may be given another now.
  std::string chat_template_;
  /// That of a run with no base, whose data may no longer give the same vocabulary.
  std::unique_ptr<Tokenizer> tokenizer_;
  /// The data is the run's, but is now read or split differently.
  bool reads_differently_ = false;
};

}  // namespace whelp
