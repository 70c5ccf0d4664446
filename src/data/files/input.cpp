#include "data/files/input.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "io/files.h"
#include "io/messages.h"
#include "io/signatures.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

constexpr size_t kStepBytes = 1 << 16;
constexpr size_t kHeldBytes = 16 << 20;

[[noreturn]] void cannot_read(std::string_view name) {
  refuse("cannot read {}: {}", name, std::generic_category().message(errno));
}

/// Null for an empty path.
File open_file(const fs::path& path, std::string_view name) {
  File file(path.empty() ? nullptr : std::fopen(path.string().c_str(), "rb"), std::fclose);
  if (!file && !path.empty()) cannot_read(name);
  return file;
}

size_t read_from(std::FILE* file, std::span<char> buffer, std::string_view name) {
  const size_t count = std::fread(buffer.data(), 1, buffer.size(), file);
  if (std::ferror(file) != 0) cannot_read(name);
  return count;
}

bool append_from(const ByteSource& source, std::string& bytes, size_t count) {
  for (const size_t end = bytes.size() + count; bytes.size() < end;) {
    const size_t start = bytes.size();
    const size_t step = std::min(end - start, kStepBytes);
    bytes.resize(start + step);
    bytes.resize(start + source(std::span(bytes).subspan(start)));
    if (bytes.size() < start + step) return false;
  }
  return true;
}

void keep_pipe(std::FILE* pipe, Input& input, const DataOptions& options) {
  const ByteSource source = [&](std::span<char> buffer) {
    options.stop_if_cancelled();
    return read_from(pipe, buffer, input.name);
  };
  std::string bytes;
  if (!append_from(source, bytes, kHeldBytes)) {
    input.held = std::move(bytes);
    return;
  }
  input.copy = std::make_shared<const TemporaryFolder>();
  input.path = input.copy->path() / "input";
  LogFile file(input.path, 0);
  while (!bytes.empty()) {
    file.append(bytes);
    bytes.clear();
    append_from(source, bytes, kHeldBytes);
  }
}

}  // namespace

Input Input::open(const fs::path& path, const DataOptions& options) {
  if (path.empty()) refuse("the name of a data file is empty");
  Input input{path == "-" ? "standard input" : quote_path(path)};
  std::error_code ignored;
  if (path == "-") {
    keep_pipe(stdin, input, options);
  } else if (fs::is_regular_file(path, ignored)) {
    input.path = path;
  } else {
    keep_pipe(open_file(path, input.name).get(), input, options);
  }
  return input;
}

ByteReader::ByteReader(const Input& input)
    : input_(input), file_(open_file(input.path, input.name)), ahead_(input.held), signature_(4, '\0') {
  if (file_) ahead_ = {signature_.data(), read_from(file_.get(), signature_, input.name)};
  const auto stored = std::bind_front(&ByteReader::read_stored, this);
  if (is_gzip(ahead_)) gunzip_.emplace(stored, input.name);
  if (is_zstd(ahead_)) unzstd_.emplace(stored, input.name);
}

size_t ByteReader::read_stored(std::span<char> buffer) {
  size_t count = ahead_.copy(buffer.data(), buffer.size());
  ahead_.remove_prefix(count);
  if (file_) count += read_from(file_.get(), buffer.subspan(count), input_.name);
  stored_bytes_ += static_cast<int64_t>(count);
  return count;
}

size_t ByteReader::read_unpacked(std::span<char> buffer) {
  if (!gunzip_ && !unzstd_) return read_stored(buffer);
  const size_t count = gunzip_ ? gunzip_->read(buffer) : unzstd_->read(buffer);
  unpacked_bytes_ += static_cast<int64_t>(count);
  check_expansion(input_.name, stored_bytes_, unpacked_bytes_);
  return count;
}

bool ByteReader::append_to(std::string& bytes, size_t count) {
  return append_from(std::bind_front(&ByteReader::read_unpacked, this), bytes, count);
}

}  // namespace whelp
