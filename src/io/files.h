#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

// What whelp asks of the file system beyond <filesystem>. A file that cannot be read or created is an InputError; a
// write that fails later, as on a full disk, is an Error.

namespace whelp {

/// An open file of the operating system's.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

/// Reads a file or a pipe to its end. Refuses one of more than `max_bytes`.
std::string read_file(const std::filesystem::path& path, int64_t max_bytes = kNoLimit);

/// The first `bytes` of a file, or all of a shorter one.
std::string read_file_start(const std::filesystem::path& path, int64_t bytes);

/// Tells a file from every other, and from what it once was.
struct FileStamp {
  uint64_t device = 0;
  uint64_t inode = 0;
  int64_t bytes = 0;
  /// In nanoseconds since 1970. A program can set the first back, but not the second.
  int64_t modified = 0;
  int64_t changed = 0;
};

/// A regular file, to be read at any offset by any thread. Unlike a mapping, it survives being cut short.
class RandomAccessFile {
 public:
  explicit RandomAccessFile(std::filesystem::path path);

  [[nodiscard]] FileStamp stamp() const;
  /// Fails unless the file has all of these bytes.
  void read(int64_t offset, std::span<std::byte> bytes) const;

 private:
  std::filesystem::path path_;
  Descriptor file_;
};

inline FileStamp stamp_of(const std::filesystem::path& path) { return RandomAccessFile(path).stamp(); }
/// When the file's contents, name or permissions last changed.
std::chrono::system_clock::time_point change_time(const std::filesystem::path& path);

enum class Readers : uint8_t { kAsUmaskAllows, kOwnerAlone };

/// A file that replaces `target` whole or not at all, even if the power fails. Without a commit it leaves nothing.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path target, Readers readers = Readers::kAsUmaskAllows);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void commit();

 private:
  std::filesystem::path target_;
  std::filesystem::path temporary_;
  Descriptor file_{-1};
};

/// Through an AtomicFile.
void write_file(const std::filesystem::path& path, std::string_view contents);

/// With those above it. It may exist already.
void create_folder(const std::filesystem::path& folder);

/// A file that grows at its end. Others can read what is appended at once.
class LogFile {
 public:
  /// Creates the file if need be, and keeps only its first `kept_bytes`.
  LogFile(std::filesystem::path path, int64_t kept_bytes);

  void append(std::string_view text);
  /// Waits until all that was appended would survive a power failure.
  void sync();

 private:
  std::filesystem::path path_;
  Descriptor file_;
};

/// Removes the uncommitted AtomicFiles that a killed process left directly in a folder. Nobody else may be writing
/// there.
void remove_temporaries(const std::filesystem::path& folder);

/// A file's bytes, read as they are touched. They stay as they were if the file is replaced or removed.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  MappedFile& operator=(MappedFile&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~MappedFile();

  [[nodiscard]] std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

/// An exclusive advisory lock, which ends with this object or with the process.
class FileLock {
 public:
  /// Locks a folder, or a file that is created if need be. Gives nothing if another holds the lock.
  static std::optional<FileLock> try_acquire(const std::filesystem::path& path);

 private:
  explicit FileLock(Descriptor file) : file_(std::move(file)) {}

  Descriptor file_;
};

}  // namespace whelp
