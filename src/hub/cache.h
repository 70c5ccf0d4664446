#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace whelp {

enum class RepositoryKind : uint8_t { kModel, kDataSet };

/// A repository on the hub. Each part is safe in a path and in a URL, but for the slashes of a revision.
struct HubName {
  /// Nothing if it cannot be one.
  static std::optional<HubName> parse(std::string_view text);

  /// As in "org/name:Q4_K_M@revision".
  [[nodiscard]] std::string at(std::string_view other_revision) const;

  std::string repository;
  std::string revision;
  /// Chooses one of its GGUF files; may be empty.
  std::string tag;
};

/// Letters, digits, '_', '-' and '.', with no '.' at either end: it cannot lead out of a folder.
bool is_plain_name(std::string_view name);
/// Such names with slashes between them.
bool is_plain_path(std::string_view path);
bool is_hexadecimal(std::string_view text, size_t digits);
inline bool is_commit(std::string_view text) { return is_hexadecimal(text, 40); }

/// One repository's part of huggingface_hub's cache. The caller has checked every name that it passes.
class HubCache {
 public:
  HubCache(const std::filesystem::path& cache, std::string_view repository,
           RepositoryKind kind = RepositoryKind::kModel);

  /// What a revision was when it was last fetched; empty if it never was.
  [[nodiscard]] std::string commit_of(const std::string& revision) const;
  void remember(const std::string& revision, const std::string& commit) const;

  [[nodiscard]] std::filesystem::path snapshot(std::string_view commit) const { return folder_ / "snapshots" / commit; }
  [[nodiscard]] std::filesystem::path blob(std::string_view etag) const { return folder_ / "blobs" / etag; }
  [[nodiscard]] std::filesystem::path lock(const std::string& etag) const { return locks_ / (etag + ".lock"); }
  /// What the hub has said of a commit's files. It is whelp's own.
  [[nodiscard]] std::filesystem::path listing(std::string_view commit) const {
    return folder_ / "whelp-listings" / commit;
  }

  [[nodiscard]] bool has(std::string_view commit, std::string_view file) const;
  /// Puts a blob into a snapshot.
  void link(std::string_view commit, std::string_view file, std::string_view etag) const;

  /// Whether the hub once said that there is no such file.
  [[nodiscard]] bool lacks(std::string_view commit, std::string_view file) const;
  void note_lack(std::string_view commit, std::string_view file) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace whelp
