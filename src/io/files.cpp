#include "io/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "core/error.h"
#include "io/messages.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporarySuffix = ".whelp-partial";
constexpr mode_t kFileMode = 0666;
constexpr mode_t kPrivateMode = 0600;

std::string reason() { return std::generic_category().message(errno); }

/// Repeats a call that a signal has interrupted.
template <typename Call>
auto uninterrupted(Call call) {
  while (true) {
    const auto result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

Descriptor open_file(const fs::path& path, int flags, mode_t mode = kFileMode) {
  return Descriptor(uninterrupted([&] { return open(path.c_str(), flags | O_CLOEXEC, mode); }));
}

Descriptor open_to_read(const fs::path& path, int flags = 0) {
  Descriptor file = open_file(path, O_RDONLY | flags);
  if (file.number() < 0) {
    const std::string cause = reason();
    refuse("cannot read {}: {}", quote_path(path), cause);
  }
  return file;
}

/// Pipes and devices have none.
std::optional<int64_t> regular_size(int file) {
  struct stat status{};
  if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return status.st_size;
}

Descriptor open_regular(const fs::path& path) {
  Descriptor file = open_to_read(path, O_NONBLOCK);  // or a pipe would wait for its writer
  if (!regular_size(file.number())) refuse("cannot read {}: it is not a regular file", quote_path(path));
  return file;
}

[[noreturn]] void fail_to_read(const fs::path& path) {
  const std::string cause = reason();
  fail("cannot read {}: {}", quote_path(path), cause);
}

/// Stops at the end, or soon after `wanted` bytes.
std::string read_about(int file, int64_t wanted, std::string_view name) {
  std::string contents;
  contents.reserve(std::min(regular_size(file).value_or(0), wanted));
  std::array<char, 1 << 16> block;  // NOLINT(*-member-init): filled before it is read
  while (std::ssize(contents) <= wanted) {
    const ssize_t count = uninterrupted([&] { return read(file, block.data(), block.size()); });
    if (count < 0) refuse("cannot read {}: {}", name, reason());
    if (count == 0) break;
    contents.append(block.data(), count);
  }
  return contents;
}

bool is_full_disk(int error) { return error == ENOSPC || error == EDQUOT || error == EFBIG; }

[[noreturn]] void fail_to_write(const fs::path& path) {
  const bool full = is_full_disk(errno);
  const std::string cause = reason();
  fail("cannot write {}: {}{}", quote_path(path), cause,
       full ? "; what was saved before is intact, so make room on the disk and try again" : "");
}

void write_all(const Descriptor& file, std::span<const std::byte> bytes, const fs::path& path) {
  while (!bytes.empty()) {
    const ssize_t count = uninterrupted([&] { return write(file.number(), bytes.data(), bytes.size()); });
    if (count < 0) fail_to_write(path);
    bytes = bytes.subspan(count);
  }
}

void sync_to_disk(const Descriptor& file, const fs::path& path) {
#ifdef __APPLE__
  // There, fsync stops at the drive's cache. Not every file system offers more.
  if (uninterrupted([&] { return fcntl(file.number(), F_FULLFSYNC); }) == 0) return;
#endif
  // These two come from file systems that have no way to sync.
  if (uninterrupted([&] { return fsync(file.number()); }) != 0 && errno != EINVAL && errno != ENOTSUP) {
    fail_to_write(path);
  }
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::string read_file(const fs::path& path, int64_t max_bytes) {
  const Descriptor file = open_to_read(path);
  if (regular_size(file.number()).value_or(0) <= max_bytes) {
    std::string contents = read_about(file.number(), max_bytes, quote_path(path));
    if (std::ssize(contents) <= max_bytes) return contents;
  }
  refuse("{} is too large: at most {} bytes can be read here", quote_path(path), max_bytes);
}

std::string read_file_start(const fs::path& path, int64_t bytes) {
  return read_about(open_to_read(path).number(), bytes, quote_path(path)).substr(0, bytes);
}

RandomAccessFile::RandomAccessFile(fs::path path) : path_(std::move(path)), file_(open_regular(path_)) {}

FileStamp RandomAccessFile::stamp() const {
  struct stat status{};
  if (fstat(file_.number(), &status) != 0) fail_to_read(path_);
  const auto nanoseconds = [](timespec time) { return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec; };
  FileStamp stamp{static_cast<uint64_t>(status.st_dev), status.st_ino, status.st_size};
#ifdef __APPLE__
  stamp.modified = nanoseconds(status.st_mtimespec);
  stamp.changed = nanoseconds(status.st_ctimespec);
#else
  stamp.modified = nanoseconds(status.st_mtim);
  stamp.changed = nanoseconds(status.st_ctim);
#endif
  return stamp;
}

void RandomAccessFile::read(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = uninterrupted([&] { return pread(file_.number(), bytes.data(), bytes.size(), offset); });
    if (count < 0) fail_to_read(path_);
    if (count == 0) fail("{} shrank to {} bytes while it was in use", quote_path(path_), stamp().bytes);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

std::chrono::system_clock::time_point change_time(const fs::path& path) {
  using Clock = std::chrono::system_clock;
  return Clock::time_point(duration_cast<Clock::duration>(std::chrono::nanoseconds(stamp_of(path).changed)));
}

AtomicFile::AtomicFile(fs::path target, Readers readers) : target_(std::move(target)) {
  for (int attempt = 0; file_.number() < 0; ++attempt) {
    temporary_ =
        target_.parent_path() / fmt::format(".{}.{}{}", target_.filename().string(), attempt, kTemporarySuffix);
    file_ =
        open_file(temporary_, O_WRONLY | O_CREAT | O_EXCL, readers == Readers::kOwnerAlone ? kPrivateMode : kFileMode);
    if (file_.number() >= 0 || errno == EEXIST) continue;
    if (is_full_disk(errno)) fail_to_write(target_);
    const std::string cause = reason();
    refuse("cannot write {}: {}", quote_path(target_), cause);
  }
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) { write_all(file_, bytes, target_); }

void AtomicFile::commit() {
  sync_to_disk(file_, target_);
  if (rename(temporary_.c_str(), target_.c_str()) != 0) fail_to_write(target_);
  temporary_.clear();
  const Descriptor folder = open_file(target_.has_parent_path() ? target_.parent_path() : ".", O_RDONLY | O_DIRECTORY);
  if (folder.number() >= 0) sync_to_disk(folder, target_);
}

void write_file(const fs::path& path, std::string_view contents) {
  AtomicFile file(path);
  file.write(contents);
  file.commit();
}

void create_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error) return;
  const std::string message = fmt::format("cannot create the folder {}: {}", quote_path(folder), error.message());
  if (is_full_disk(error.value())) fail("{}; make room on the disk and try again", message);
  refuse("{}", message);
}

LogFile::LogFile(fs::path path, int64_t kept_bytes)
    : path_(std::move(path)), file_(open_file(path_, O_WRONLY | O_CREAT | O_APPEND)) {
  if (file_.number() < 0 || ftruncate(file_.number(), kept_bytes) != 0) fail_to_write(path_);
}

void LogFile::append(std::string_view text) { write_all(file_, std::as_bytes(std::span(text)), path_); }

void LogFile::sync() { sync_to_disk(file_, path_); }

void remove_temporaries(const fs::path& folder) {
  std::error_code ignored;  // leftovers do no harm but take room
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with('.') && name.ends_with(kTemporarySuffix)) fs::remove(entry.path(), ignored);
  }
}

MappedFile::MappedFile(const fs::path& path) {
  const Descriptor file = open_regular(path);
  const int64_t size = regular_size(file.number()).value_or(0);
  if (size == 0) return;
  const void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (address == MAP_FAILED) {
    const std::string cause = reason();
    fail("cannot map {}: {}", quote_path(path), cause);
  }
  bytes_ = {static_cast<const char*>(address), static_cast<size_t>(size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

std::optional<FileLock> FileLock::try_acquire(const fs::path& path) {
  std::error_code ignored;
  Descriptor file = open_file(path, fs::is_directory(path, ignored) ? O_RDONLY : O_RDWR | O_CREAT);
  if (file.number() >= 0 && flock(file.number(), LOCK_EX | LOCK_NB) == 0) return FileLock(std::move(file));
  if (errno == EWOULDBLOCK) return std::nullopt;
  const std::string cause = reason();
  refuse("cannot lock {}: {}", quote_path(path), cause);
}

}  // namespace whelp
