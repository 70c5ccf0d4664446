#pragma once

#include <deque>
#include <filesystem>
#include <optional>

#include "data/data_options.h"
#include "data/files/temporary_folder.h"
#include "data/tokens/prepared.h"
#include "io/files.h"

// Prepared tokens on disk. A file is little-endian: "whelptok", its version and the ids' width in 32 bits each; the
// ids; row ends, row hashes and answers in 64 bits each; notices and counts in JSON; and a footer.

namespace whelp {

/// Raise it when the layout changes, and when the same data would give other tokens.
constexpr uint32_t kTokenCacheVersion = 2;

/// Nothing if the file is missing, damaged or of another version.
std::optional<Prepared> open_cached(const std::filesystem::path& path, const DataOptions& options);

/// Removes the files that were used longest ago until the folder holds `max_bytes` at most, and what killed runs left.
/// It spares those of the last minute, which another run may be about to open.
void trim_cache(const std::filesystem::path& folder, int64_t max_bytes);

/// Creates the folder, or takes from other users what they could see of it. Throws CannotStore.
void make_private(const std::filesystem::path& folder);

/// The file could not be created or written.
class CannotStore : public Error {
 public:
  using Error::Error;
};

/// Collects tokens in memory and, once they outgrow `memory_bytes`, in a file. Unless it finishes it leaves nothing.
class TokenWriter {
 public:
  /// An empty path stands for a temporary file.
  TokenWriter(std::filesystem::path path, int64_t vocabulary, int64_t memory_bytes);

  /// Of the same vocabulary.
  void append(const TokenArray& tokens);
  /// Marks the next `length` tokens, of those that belong to no row yet, as a row. `answers` count from its start.
  void add_row(int64_t length, std::span<const int64_t> answers, bool is_chat, uint64_t hash);
  /// Counts a row of a file. `skipped` says why it gave no tokens, if it gave none.
  void count_source_row(const std::string& skipped);
  [[nodiscard]] int64_t rows() const { return std::ssize(row_ends_); }

  Prepared finish(const std::vector<Phrase>& notices) &&;

 private:
  void write(std::string_view bytes);
  void flush();

  std::filesystem::path path_;
  int64_t memory_bytes_;
  std::optional<TemporaryFolder> temporary_;
  std::optional<AtomicFile> file_;
  std::string buffer_;
  uint32_t flushed_crc_ = 0;
  int64_t tokens_ = 0;
  std::deque<int64_t> row_ends_;
  std::deque<uint64_t> row_hashes_;
  std::deque<int64_t> answers_;
  int64_t source_rows_ = 0;
  std::map<std::string, int64_t> skips_;
  bool has_chats_ = false;
  bool has_bare_prompts_ = false;
};

}  // namespace whelp
