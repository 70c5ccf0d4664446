#include "hub/cache.h"

#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "io/files.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::string folder_name(std::string_view repository, RepositoryKind kind) {
  std::string name = fmt::format("{}--{}", kind == RepositoryKind::kModel ? "models" : "datasets", repository);
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  return name;
}

}  // namespace

bool is_plain_name(std::string_view name) {
  const auto is_plain = [](char c) {
    return (c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_' || c == '-' || c == '.';
  };
  return !name.empty() && name.size() <= 160 && name.front() != '.' && name.back() != '.' &&
         std::ranges::all_of(name, is_plain);
}

bool is_plain_path(std::string_view path) {
  return !path.empty() && std::ranges::all_of(std::views::split(path, '/'), [](const auto& part) {
    return is_plain_name(std::string_view(part.begin(), part.end()));
  });
}

bool is_hexadecimal(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::optional<HubName> HubName::parse(std::string_view text) {
  const size_t at = text.find('@');
  HubName name{std::string(text.substr(0, at)), std::string(at == std::string::npos ? "main" : text.substr(at + 1))};
  for (std::string* part : {&name.repository, &name.revision}) {
    const size_t colon = part->find(':');
    if (colon == std::string::npos || !name.tag.empty()) continue;
    name.tag = part->substr(colon + 1);
    part->resize(colon);
    if (!is_plain_name(name.tag)) return {};
  }
  // The cache spells the slash as "--".
  if (std::ranges::count(name.repository, '/') > 1 || name.repository.find("--") != std::string::npos) return {};
  if (!is_plain_path(name.repository) || !is_plain_path(name.revision)) return {};
  return name;
}

std::string HubName::at(std::string_view other_revision) const {
  return fmt::format("{}{}{}@{}", repository, tag.empty() ? "" : ":", tag, other_revision);
}

HubCache::HubCache(const fs::path& cache, std::string_view repository, RepositoryKind kind)
    : folder_(cache / folder_name(repository, kind)), locks_(cache / ".locks" / folder_name(repository, kind)) {}

std::string HubCache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  const fs::path ref = folder_ / "refs" / revision;
  std::string commit = is_file(ref) ? read_file_start(ref, 40) : "";
  return is_commit(commit) ? commit : "";
}

void HubCache::remember(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path ref = folder_ / "refs" / revision;
  create_folder(ref.parent_path());
  write_file(ref, commit);
}

bool HubCache::has(std::string_view commit, std::string_view file) const { return is_file(snapshot(commit) / file); }

void HubCache::link(std::string_view commit, std::string_view file, std::string_view etag) const {
  if (has(commit, file)) return;
  const fs::path path = snapshot(commit) / file;
  create_folder(path.parent_path());
  std::error_code error;
  fs::remove(path, error);  // a link whose blob is gone
  fs::create_symlink(blob(etag).lexically_relative(path.parent_path()), path, error);
  if (error && !has(commit, file)) write_file(path, MappedFile(blob(etag)).bytes());  // not every disk has links
}

bool HubCache::lacks(std::string_view commit, std::string_view file) const {
  return is_file(folder_ / ".no_exist" / commit / file);
}

void HubCache::note_lack(std::string_view commit, std::string_view file) const {
  try {
    const fs::path note = folder_ / ".no_exist" / commit / file;
    create_folder(note.parent_path());
    write_file(note, "");
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it only saves a request, and the cache may be read-only
  }
}

}  // namespace whelp
