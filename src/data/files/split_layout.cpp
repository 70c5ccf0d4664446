#include "data/files/split_layout.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "io/ascii.h"
#include "io/messages.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

enum class Split : uint8_t { kNone, kTrain, kValidation, kTest };

Split split_called(std::string_view word) {
  if (word == "train" || word == "training") return Split::kTrain;
  if (word == "validation" || word == "valid" || word == "val" || word == "dev") return Split::kValidation;
  if (word == "test" || word == "testing" || word == "eval" || word == "evaluation") return Split::kTest;
  return Split::kNone;
}

/// By the last word that names one: "train_test_split_test.jsonl" is no training data.
Split split_in(std::string_view name) {
  Split split = Split::kNone;
  while (!name.empty()) {
    const size_t end = std::min(name.find_first_of("-._ 0123456789"), name.size());
    if (const Split named = split_called(name.substr(0, end)); named != Split::kNone) split = named;
    name.remove_prefix(std::min(end + 1, name.size()));
  }
  return split;
}

struct Place {
  Split split = Split::kNone;
  /// Above the name that tells the split.
  fs::path folder;
};

/// The innermost name counts: "training_data/test.jsonl" is held out.
Place place_of(fs::path path) {
  for (; !path.empty(); path = path.parent_path()) {
    const Split split = split_in(lower_case(path.filename().string()));
    if (split != Split::kNone) return {split, path.parent_path()};
  }
  return {};
}

}  // namespace

bool is_about_data(const fs::path& path) {
  constexpr std::array<std::string_view, 9> kStems{"readme",       "license",       "citation",
                                                   "dataset_info", "dataset_infos", "dataset_dict",
                                                   "_success",     "_metadata",     "_common_metadata"};
  return std::ranges::count(kStems, lower_case(path.stem().string())) > 0;
}

SplitLayout lay_out_splits(std::span<const DataFile> files) {
  SplitLayout layout;
  const auto is_rows = [](const DataFile& file) { return !file.is_text && !is_about_data(file.path); };
  const bool has_rows = std::ranges::any_of(files, is_rows);
  std::map<Split, std::vector<size_t>> splits;
  std::vector<size_t> beside_rows;
  for (size_t i = 0; i < files.size(); ++i) {
    if (is_about_data(files[i].path)) {
      layout.about_data.push_back(i);
    } else if (has_rows && files[i].is_text) {
      beside_rows.push_back(i);
    } else {
      const Place place = place_of(files[i].path);
      splits[place.split].push_back(i);
      if (place.split == Split::kTrain) layout.subsets.insert(place.folder.string());
    }
  }

  const bool has_train = splits.contains(Split::kTrain);
  if (!has_rows && !splits.empty() && (!has_train || splits.contains(Split::kNone))) {
    layout = {};
    for (size_t i = 0; i < files.size(); ++i) layout.training.push_back(i);
    return layout;
  }

  const auto join = [](std::vector<size_t>& list, const std::vector<size_t>& more) {
    list.insert(list.end(), more.begin(), more.end());
    std::ranges::sort(list);
  };
  const bool has_validation = splits.contains(Split::kValidation);
  layout.held_out_name = has_validation ? "validation" : "test";
  layout.training = splits[Split::kTrain];
  layout.held_out = splits[Split::kValidation];
  join(has_validation ? layout.left_out : layout.held_out, splits[Split::kTest]);
  // Beside a train and a held-out split, another file of rows may well hold both.
  join(has_train && !layout.held_out.empty() ? layout.left_out : layout.training, splits[Split::kNone]);
  // Scripts and notes are no data. A ".txt" file may be, so its kind is left to clash with that of the rows.
  for (const size_t i : beside_rows) {
    const bool is_data = layout.held_out.empty() && (!has_train || files[i].path.extension() == ".txt");
    (is_data ? layout.training : layout.left_out).push_back(i);
  }
  return layout;
}

std::string missing_shards(std::span<const fs::path> paths) {
  constexpr std::string_view kOf = "-of-";
  // By the name before a shard's number and the count after it, how many are there.
  std::map<std::pair<std::string, int64_t>, int64_t> series;
  for (const fs::path& path : paths) {
    const std::string name = path.filename().string();
    const size_t of = name.rfind(kOf);
    const size_t dash = of == std::string::npos || of == 0 ? std::string::npos : name.rfind('-', of - 1);
    if (dash == std::string::npos) continue;
    int64_t count = 0;
    std::from_chars(name.data() + of + kOf.size(), name.data() + name.size(), count);
    ++series[{(path.parent_path() / name.substr(0, dash)).string(), count}];
  }
  for (const auto& [named, found] : series) {
    const auto& [start, count] = named;
    if (found < count) return fmt::format("{} has only {} of its {} shards", quote_path(start), found, count);
  }
  return {};
}

}  // namespace whelp
