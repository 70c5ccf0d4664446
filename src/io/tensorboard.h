#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "io/files.h"

namespace whelp {

struct ScalarSummary {
  std::string_view name;
  float value;
};

/// A TensorBoard event file that holds scalars. Times are in seconds since 1970.
class EventFile {
 public:
  /// Takes the place of any that whelp wrote in the folder before. It has a later name, since a TensorBoard that is
  /// running reads each file only once.
  EventFile(const std::filesystem::path& folder, double time);

  /// The event reaches the file at the next flush, if not before.
  void add(int64_t step, double time, std::span<const ScalarSummary> scalars);
  void flush();

 private:
  void add_record(std::string_view event);

  LogFile file_;
  std::string unwritten_;
};

}  // namespace whelp
