#pragma once

#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <vector>

// Which files of a data set are trained on, and which validate. Their names tell, as they do on the hub.

namespace whelp {

struct DataFile {
  /// From the data set's folder.
  std::filesystem::path path;
  bool is_text = false;
};

/// Each list holds indices of files.
struct SplitLayout {
  /// The train split, or all data if the files name no splits.
  std::vector<size_t> training;
  /// The validation split, or else the test split.
  std::vector<size_t> held_out;
  /// "validation" or "test".
  std::string_view held_out_name;
  /// The test split beside a validation split, and what belongs to no split.
  std::vector<size_t> left_out;
  /// A README and the like.
  std::vector<size_t> about_data;
  /// The folders that have a train split of their own. The hub calls them subsets.
  std::set<std::string> subsets;
};

/// Plain text has splits only if every file names one: source code has `train` and `test` folders too.
SplitLayout lay_out_splits(std::span<const DataFile> files);

/// A README, a licence or a data set's metadata.
bool is_about_data(const std::filesystem::path& path);

/// A series such as 'train-*-of-00004' that lacks some of its shards, in words; empty if there is none.
std::string missing_shards(std::span<const std::filesystem::path> paths);

}  // namespace whelp
