#pragma once

#include <optional>
#include <span>
#include <vector>

#include "data/files/input.h"
#include "data/files/notes.h"
#include "data/files/split_layout.h"
#include "text/unicode/decoding.h"

namespace whelp {

/// What a data set with splits gives: its train split, or the one that is held out.
enum class DataUse : uint8_t { kTraining, kScoring };

struct ListedInputs {
  std::vector<Input> used;
  /// The validation or test splits of data that is for training.
  std::vector<Input> held_out;
  /// All local files, with the other splits and those about the data.
  std::vector<Input> unsplit;
};

/// Finds the files that paths name, and their formats.
class InputLister {
 public:
  InputLister(const DataOptions& options, DataUse use, const NoticeCallback& on_notice);

  /// A file, a folder, "-" for standard input, or a data set on the hub.
  void add(const std::filesystem::path& path);
  ListedInputs finish() &&;

 private:
  void add_folder(const std::filesystem::path& folder);
  void add_from_hub(const std::string& name);
  /// Refuses a data set that has nothing for this use. The rest of `skipped` is filled in.
  void take_splits(const std::string& name, SplitLayout layout, std::span<const DataFile> files,
                   std::vector<std::string> skipped, const std::function<Input(size_t)>& input_of);

  /// Sets the format, or refuses one that whelp does not read.
  [[nodiscard]] Input identified(Input input, const std::filesystem::path& path, std::string_view start) const;
  [[nodiscard]] DataFormat format_of(const Input& input, const std::filesystem::path& path,
                                     std::string_view start) const;
  /// Whether a file in a folder is passed over. Bare tokens cannot be told from other binary files.
  bool skips(const Input& input, std::string_view start);
  [[nodiscard]] bool reads_rows() const;

  const DataOptions& options_;
  DataUse use_;
  const NoticeCallback& on_notice_;
  TextDecoder decoder_;
  std::optional<DataFormat> forced_;
  Notes notes_;
  ListedInputs inputs_;
};

}  // namespace whelp
