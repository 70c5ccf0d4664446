#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "whelp/error.h"
#include "whelp/options.h"

namespace whelp {

/// The values of --format. "json" is JSON Lines too.
constexpr std::array<std::string_view, 6> kDataFormats{"auto", "text", "json", "csv", "tsv", "tokens"};

/// What preparation throws once DataOptions::cancelled says yes. It leaves no file behind.
class Cancelled : public Error {
 public:
  Cancelled() : Error("stopped while the data was being prepared") {}
};

/// How files become tokens.
struct DataOptions {
  TextOptions text;
  /// One of kDataFormats, for every file. "auto" goes by a file's extension or, if it has none, by its start. Messages
  /// call this --format.
  std::string format = "auto";
  /// Text that spells a special token is that token, except in a chat's messages.
  bool special_tokens = true;
  /// Left out wherever a folder holds them: a run's own output, say. They need not exist.
  std::vector<std::filesystem::path> excluded;
  /// Asked every few megabytes, on the caller's thread. It may be empty.
  std::function<bool()> cancelled;

  void stop_if_cancelled() const {
    if (cancelled && cancelled()) throw Cancelled();
  }
};

}  // namespace whelp
