#include "train/log_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "formats/messages.h"

namespace whelp {

LogFile::LogFile(std::filesystem::path path, int64_t kept_bytes)
    : path_(std::move(path)), file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (file_.number() < 0 || ftruncate(file_.number(), kept_bytes) != 0) fail_to_write();
}

void LogFile::append(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(file_.number(), text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno != EINTR) {
      fail_to_write();
    }
  }
}

void LogFile::sync() {
  if (fsync(file_.number()) != 0) fail_to_write();
}

void LogFile::fail_to_write() const {
  const std::string reason = std::generic_category().message(errno);
  fail("cannot write {}: {}", quote_path(path_), reason);
}

}  // namespace whelp
