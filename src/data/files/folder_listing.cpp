#include "data/files/folder_listing.h"

#include <algorithm>
#include <functional>
#include <set>
#include <string>

#include "core/error.h"
#include "io/messages.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// Adds a folder's entries to a stack, so that the first name is on top.
void push_entries(const fs::path& folder, std::vector<fs::path>& stack) {
  std::error_code error;
  std::vector<std::string> names;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  if (error) refuse("cannot read the folder {}: {}", quote_path(folder), error.message());
  std::ranges::sort(names, std::greater());
  for (const std::string& name : names) stack.push_back(folder / name);
}

/// With links resolved; empty for what does not exist.
fs::path real_path(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored);
}

bool is_run(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / "run.toml", ignored) && fs::exists(folder / "metrics.jsonl", ignored);
}

}  // namespace

FolderListing list_folder(const fs::path& folder, std::span<const fs::path> excluded) {
  std::set<fs::path> left_out;
  for (const fs::path& path : excluded) left_out.insert(real_path(path));
  std::set<fs::path> seen{real_path(folder)};
  std::vector<fs::path> stack;
  push_entries(folder, stack);

  FolderListing listing;
  while (!stack.empty()) {
    const fs::path path = std::move(stack.back());
    stack.pop_back();
    const fs::path real = real_path(path);
    if (!real.empty() && left_out.contains(real)) continue;

    std::error_code ignored;
    const fs::file_status status = fs::status(real, ignored);
    if (path.filename().string().starts_with('.')) {
      ++listing.hidden;
    } else if (!(fs::is_directory(status) || fs::is_regular_file(status)) || !seen.insert(real).second) {
      ++listing.others;
    } else if (fs::is_regular_file(status)) {
      listing.files.push_back(path);
    } else if (is_run(path)) {
      ++listing.runs;
    } else {
      push_entries(path, stack);
    }
  }
  return listing;
}

}  // namespace whelp
