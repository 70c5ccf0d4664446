#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>

#include "io/files.h"

// Files of little-endian token ids: nanoGPT's, which are bare uint16, and llm.c's, which have a header of 1,024 bytes.

namespace whelp {

/// Whether a file that starts so is one of llm.c's. nanoGPT's have no mark, other than a name that ends in ".bin".
bool has_token_header(std::string_view start);

/// Which tokenizer wrote a file. whelp puts it at the end of the header, where llm.c has zeros.
struct TokenizerMark {
  uint32_t vocabulary = 0;
  /// Of what those tokens stand for.
  uint64_t hash = 0;

  bool operator==(const TokenizerMark&) const = default;
};

/// Read as it is needed, not loaded.
class TokenFile {
 public:
  /// Unless it `stays_open`, each read opens it anew: a process may hold only so many files.
  explicit TokenFile(std::filesystem::path path, bool stays_open = true);

  /// Bytes for each id: 2 or 4.
  [[nodiscard]] int width() const { return width_; }
  [[nodiscard]] int64_t size() const { return (stamp_.bytes - header_bytes_) / width_; }
  [[nodiscard]] const std::optional<TokenizerMark>& mark() const { return mark_; }

  /// `offset` is in bytes, from the first id. Fails if the file has changed since it was opened.
  void read(int64_t offset, std::span<std::byte> bytes) const;
  /// Refuses ids that a tokenizer of this many tokens did not write. It reads the whole file, in constant memory.
  void check_ids(int64_t vocabulary) const;

 private:
  std::filesystem::path path_;
  std::optional<RandomAccessFile> file_;
  FileStamp stamp_;
  int64_t header_bytes_ = 0;
  int width_ = 2;
  std::optional<TokenizerMark> mark_;
};

/// Writes llm.c's format as the ids come: uint16 if the vocabulary fits, else uint32. Without a commit it leaves
/// nothing.
class TokenFileWriter {
 public:
  TokenFileWriter(std::filesystem::path path, TokenizerMark tokenizer);

  /// Little-endian ids of `width` bytes each, as TokenSpan::bytes gives them.
  void append(std::span<const uint8_t> ids, int width);
  void commit();

  [[nodiscard]] int64_t size() const { return size_; }

 private:
  std::filesystem::path path_;
  /// The header's count is known last, so the file is finished under this hidden name.
  std::filesystem::path draft_;
  AtomicFile file_;
  int width_;
  int64_t size_ = 0;
};

}  // namespace whelp
