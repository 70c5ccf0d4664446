#include "formats/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "formats/messages.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporarySuffix = ".whelp-partial";
constexpr mode_t kFileMode = 0666;

std::string reason() { return std::generic_category().message(errno); }

/// Repeats a call that a signal has interrupted.
template <typename Call>
auto uninterrupted(Call call) {
  while (true) {
    const auto result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

Descriptor open_file(const fs::path& path, int flags) {
  return Descriptor(uninterrupted([&] { return open(path.c_str(), flags | O_CLOEXEC, kFileMode); }));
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

std::string read_whole(int file, int64_t max_bytes, std::string_view name) {
  if (regular_size(file).value_or(0) <= max_bytes) {
    std::string contents = read_about(file, max_bytes, name);
    if (std::ssize(contents) <= max_bytes) return contents;
  }
  refuse("{} is too large: at most {} bytes can be read here", name, max_bytes);
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::string read_file(const fs::path& path, int64_t max_bytes) {
  return read_whole(open_to_read(path).number(), max_bytes, quote_path(path));
}

std::string read_standard_input(int64_t max_bytes) { return read_whole(STDIN_FILENO, max_bytes, "standard input"); }

std::string read_file_start(const fs::path& path, int64_t bytes) {
  return read_about(open_to_read(path).number(), bytes, quote_path(path)).substr(0, bytes);
}

AtomicFile::AtomicFile(fs::path target) : target_(std::move(target)) {
  for (int attempt = 0; file_.number() < 0; ++attempt) {
    temporary_ =
        target_.parent_path() / fmt::format(".{}.{}{}", target_.filename().string(), attempt, kTemporarySuffix);
    file_ = open_file(temporary_, O_WRONLY | O_CREAT | O_EXCL);
    if (file_.number() >= 0 || errno == EEXIST) continue;
    if (errno == ENOSPC || errno == EDQUOT) fail_to_write();
    const std::string cause = reason();
    refuse("cannot write {}: {}", quote_path(target_), cause);
  }
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::fail_to_write() const {
  const bool full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
  const std::string cause = reason();
  fail("cannot write {}: {}{}", quote_path(target_), cause,
       full ? "; any earlier version of it is intact, so make room on the disk and try again" : "");
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = uninterrupted([&] { return ::write(file_.number(), bytes.data(), bytes.size()); });
    if (count < 0) fail_to_write();
    bytes = bytes.subspan(count);
  }
}

void AtomicFile::commit() {
  // EINVAL comes from file systems that have no way to sync.
  const auto sync = [&](const Descriptor& file) {
    if (uninterrupted([&] { return fsync(file.number()); }) != 0 && errno != EINVAL) fail_to_write();
  };
  sync(file_);
  if (rename(temporary_.c_str(), target_.c_str()) != 0) fail_to_write();
  temporary_.clear();
  const Descriptor folder = open_file(target_.has_parent_path() ? target_.parent_path() : ".", O_RDONLY | O_DIRECTORY);
  if (folder.number() >= 0) sync(folder);
}

void write_file(const fs::path& path, std::string_view contents) {
  AtomicFile file(path);
  file.write(contents);
  file.commit();
}

bool is_temporary(const fs::path& path) {
  const std::string name = path.filename().string();
  return name.starts_with('.') && name.ends_with(kTemporarySuffix);
}

void remove_temporaries(const fs::path& folder) {
  std::error_code ignored;  // leftovers do no harm but take room
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (is_temporary(entry.path())) fs::remove(entry.path(), ignored);
  }
}

MappedFile::MappedFile(const fs::path& path) {
  const Descriptor file = open_to_read(path, O_NONBLOCK);  // or a pipe would wait for its writer
  const std::optional<int64_t> size = regular_size(file.number());
  if (!size) refuse("cannot read {}: it is not a regular file", quote_path(path));
  if (*size == 0) return;
  const void* address = mmap(nullptr, *size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (address == MAP_FAILED) {
    const std::string cause = reason();
    fail("cannot map {}: {}", quote_path(path), cause);
  }
  bytes_ = {static_cast<const char*>(address), static_cast<size_t>(*size)};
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
