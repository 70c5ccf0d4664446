#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

#include "formats/files.h"

// Files of little-endian token ids: nanoGPT's, which are bare uint16, and llm.c's, which have a header of 1,024 bytes.

namespace whelp {

/// Whether a file that starts so is one of llm.c's. nanoGPT's have no mark, other than a name that ends in ".bin".
bool has_token_header(std::string_view start);

/// Mapped, not loaded.
class TokenFile {
 public:
  explicit TokenFile(std::filesystem::path path);

  /// The ids alone, as a TokenSpan takes them. They survive a move.
  [[nodiscard]] std::span<const uint8_t> bytes() const { return ids_; }
  /// Bytes for each id: 2 or 4.
  [[nodiscard]] int width() const { return width_; }
  [[nodiscard]] int64_t size() const { return std::ssize(ids_) / width_; }

  /// Refuses the first id that is not below `vocabulary`, by its place. It reads the whole file, in constant memory.
  void check_ids(int64_t vocabulary) const;

 private:
  std::filesystem::path path_;
  MappedFile file_;
  std::span<const uint8_t> ids_;
  int width_ = 2;
};

/// Writes llm.c's format as the ids come: uint16 if the vocabulary fits, else uint32. Without a commit it leaves
/// nothing.
class TokenFileWriter {
 public:
  TokenFileWriter(std::filesystem::path path, int64_t vocabulary);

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
