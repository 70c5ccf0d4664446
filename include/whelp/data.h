#pragma once

#include <cstdint>
#include <vector>

#include "whelp/example.h"
#include "whelp/train.h"

namespace whelp {

struct DataReportOptions {
  /// Files, folders, "-" for standard input, or "hf://datasets/org/name".
  std::vector<std::filesystem::path> data;
  /// Any of data_settings().
  SettingValues settings;
  /// How many rows are shown.
  int64_t limit = 3;
};

/// The training_settings() that decide what the model sees.
std::vector<SettingInfo> data_settings();

/// A text has no rows, and counts only its tokens.
struct DataCounts {
  /// In the files.
  int64_t rows = 0;
  /// What the rows become. A chat gives several if its template shows an answer whole only while it is the last.
  int64_t examples = 0;
  /// Rows with nothing to learn, and examples whose first label is past the context. The notices say why.
  int64_t skipped = 0;
  /// Examples that lose labels to the context.
  int64_t cut = 0;
  /// Rows with the content of an earlier one.
  int64_t duplicates = 0;
  /// Examples to validate on, from among these or from other files.
  int64_t held_out = 0;
  int64_t tokens = 0;
  /// Within the context.
  int64_t labels = 0;
};

struct LengthBin {
  /// Both ends are included.
  int64_t least_tokens = 0;
  int64_t most_tokens = 0;
  int64_t examples = 0;
};

struct DataReport {
  /// The first ones, in the order of the files; of a text, its first windows.
  std::vector<Example> rows;
  DataCounts counts;
  /// As it was given, or as train() chooses it if memory allows.
  int64_t context = 0;
  /// A histogram, by powers of two.
  std::vector<LengthBin> lengths;
};

/// Reads data as train() does. It needs the model's tokenizer and config, but no weights and no device. Of the
/// callbacks it uses on_notice, on_download and should_stop, which ends it with an Error.
DataReport report_data(const DataReportOptions& options, const TrainCallbacks& callbacks = {});

}  // namespace whelp
