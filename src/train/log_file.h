#pragma once

#include <filesystem>
#include <string_view>

#include "formats/files.h"

namespace whelp {

/// A file that grows at its end. Others can read what is appended at once.
class LogFile {
 public:
  /// Creates the file if need be, and keeps only its first `kept_bytes`.
  LogFile(std::filesystem::path path, int64_t kept_bytes);

  void append(std::string_view text);
  /// Waits until all that was appended would survive a power failure.
  void sync();

 private:
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  Descriptor file_;
};

}  // namespace whelp
