#include "train/config/shareable_path.h"

#include <algorithm>

#include "core/system.h"
#include "io/checksum.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// A note is a symbolic link. Empty if there is no cache.
fs::path note_path(const fs::path& way, std::string_view key) {
  const fs::path cache = cache_folder();
  if (cache.empty()) return {};
  return cache / "whelp" / "paths" / cache_name(std::string(key) + way.native());
}

/// A run can do without the note, as long as it is given its data again.
void write_note(const fs::path& note, const fs::path& target) {
  std::error_code ignored;
  fs::create_directories(note.parent_path(), ignored);
  fs::permissions(note.parent_path(), fs::perms::owner_all, ignored);
  fs::remove(note, ignored);
  fs::create_symlink(target, note, ignored);
}

/// With no link and no dots in its folders. The last name stays, since it may tell a file's format.
fs::path resolved(const fs::path& path) {
  std::error_code ignored;
  const fs::path whole = fs::absolute(path);
  if (fs::is_directory(whole, ignored)) return fs::canonical(whole);
  return fs::weakly_canonical(whole.parent_path(), ignored) / whole.filename();
}

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(path, folder).in2 == folder.end();
}

bool is_telling(const fs::path& from, const fs::path& to) {
  if (from == from.root_path() || !is_within(to, "/" / *from.relative_path().begin())) return true;
  const std::string home = environment_value("HOME");
  return !home.empty() && is_within(to, resolved(home)) && !is_within(from, resolved(home));
}

}  // namespace

fs::path shareable_path(const fs::path& path, const fs::path& folder, std::string_view key) {
  const fs::path from = resolved(folder);
  const fs::path to = resolved(path);
  fs::path way = is_telling(from, to) ? to.filename() : to.lexically_relative(from);
  // A bare name could be taken for a preset, a model on the hub or a number.
  if (!way.native().starts_with("../")) way = "." / way;
  write_note(note_path(way, key), to);
  return way;
}

fs::path find_shared_path(const fs::path& way, const fs::path& folder, std::string_view key) {
  std::error_code ignored;
  if (fs::exists(folder / way, ignored)) return folder / way;
  const fs::path noted = fs::read_symlink(note_path(way, key), ignored);
  return noted.empty() ? folder / way : noted;
}

}  // namespace whelp
