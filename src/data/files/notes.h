#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/messages.h"

namespace whelp {

/// What reading changed or left out. A thousand files or rows give one notice for each kind of change.
class Notes {
 public:
  /// `place` is a file or a row, as `noun` says.
  void add(const std::string& place, const std::string& change, std::string_view noun = "file", int64_t count = 1) {
    Tally& tally = tallies_[change];
    if (tally.count == 0) tally = {place, fmt::format("other {}", noun)};
    tally.count += count;
  }

  [[nodiscard]] std::vector<std::string> lines() const {
    std::vector<std::string> lines;
    for (const auto& [change, tally] : tallies_) {
      const std::string others = tally.count > 1 ? " and " + counted(tally.count - 1, tally.other) : "";
      lines.push_back(fmt::format("{}{}: {}", tally.first, others, change));
    }
    return lines;
  }

 private:
  struct Tally {
    std::string first;
    std::string other;
    int64_t count = 0;
  };

  std::map<std::string, Tally> tallies_;
};

}  // namespace whelp
