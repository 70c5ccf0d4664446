#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "core/mentions.h"
#include "whelp/error.h"
#include "whelp/options.h"

// How to reach the hub, and how a caller follows a download.

namespace whelp {

struct DownloadProgress {
  std::string_view file;
  int64_t bytes = 0;
  /// −1 if the server does not say.
  int64_t total_bytes = -1;
};

/// Each may be empty. They are called on the caller's thread, and what they throw passes through.
struct HubCallbacks {
  NoticeCallback on_notice;
  /// Called often; the last call for a file has `bytes == total_bytes`.
  std::function<void(const DownloadProgress&)> on_progress;
  /// Asked at least once a second. True ends the download with DownloadCancelled.
  std::function<bool()> cancelled;
};

/// What had arrived is kept, and the next download goes on from there.
class DownloadCancelled : public Error {
 public:
  DownloadCancelled() : Error(phrase("the download was stopped; the same {} resumes it", invocation())) {}
};

struct HubSettings {
  /// From the variables that huggingface_hub reads, and its stored token.
  static HubSettings from_environment();

  std::string endpoint = "https://huggingface.co";
  std::filesystem::path cache;
  std::string token;
  bool offline = false;
  /// Certificates to trust in place of libcurl's own; either may be empty.
  std::string ca_file;
  std::string ca_folder;
  /// A request is given up after this many failures in a row. The pause between them doubles.
  int attempts = 5;
  std::chrono::milliseconds first_pause{500};
  /// How long a server may be silent.
  std::chrono::seconds patience{30};
};

}  // namespace whelp
