#pragma once

#include <filesystem>

#include "device/device.h"

namespace whelp {

/// Carries kernel picks from run to run in a file. It only saves time, so a file that cannot be read or written, or is
/// of another version, is passed over.
class TuningCache {
 public:
  /// Loads the picks. An empty `cache_folder` turns it off.
  TuningCache(Tuning& tuning, const std::filesystem::path& cache_folder);
  TuningCache(const TuningCache&) = delete;
  TuningCache& operator=(const TuningCache&) = delete;
  /// Adds the picks that are new.
  ~TuningCache();

 private:
  Tuning& tuning_;
  std::filesystem::path path_;
};

}  // namespace whelp
