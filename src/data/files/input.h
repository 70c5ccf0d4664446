#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "data/data_options.h"
#include "data/files/temporary_folder.h"
#include "io/gzip.h"
#include "io/unzstd.h"

namespace whelp {

enum class DataFormat : uint8_t { kText, kJson, kCsv, kTsv, kParquet, kTokens };

/// A file of data that can be read any number of times. What came through a pipe is kept, in memory or on disk.
struct Input {
  /// A file, a pipe, or "-" for standard input.
  static Input open(const std::filesystem::path& path, const DataOptions& options);

  /// Quoted, for messages.
  std::string name;
  /// Empty if the bytes are `held`.
  std::filesystem::path path;
  std::string held;
  /// Where `path` is, if it is the copy of a pipe.
  std::shared_ptr<const TemporaryFolder> copy;
  DataFormat format = DataFormat::kText;
};

/// An input's bytes, unpacked if they are a gzip or zstd file.
class ByteReader {
 public:
  explicit ByteReader(const Input& input);
  ByteReader(const ByteReader&) = delete;
  ByteReader& operator=(const ByteReader&) = delete;
  ~ByteReader() = default;

  /// Says whether there were as many as `count`.
  bool append_to(std::string& bytes, size_t count);

 private:
  size_t read_stored(std::span<char> buffer);
  size_t read_unpacked(std::span<char> buffer);

  const Input& input_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  /// What comes before the rest of `file_`.
  std::string_view ahead_;
  std::string signature_;
  std::optional<Gunzip> gunzip_;
  std::optional<Unzstd> unzstd_;
  int64_t stored_bytes_ = 0;
  int64_t unpacked_bytes_ = 0;
};

}  // namespace whelp
