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
  void add(const std::string& place, const Phrase& change, std::string_view noun = "file", int64_t count = 1) {
    Tally& tally = tallies_[change.text()];
    if (tally.count == 0) tally = {change, place, fmt::format("other {}", noun)};
    tally.count += count;
  }

  [[nodiscard]] std::vector<Phrase> lines() const {
    std::vector<Phrase> lines;
    for (const auto& [text, tally] : tallies_) {
      const std::string others = tally.count > 1 ? " and " + counted(tally.count - 1, tally.other) : "";
      lines.push_back(phrase("{}{}: {}", tally.first, others, tally.change));
    }
    return lines;
  }

 private:
  struct Tally {
    Phrase change;
    std::string first;
    std::string other;
    int64_t count = 0;
  };

  std::map<std::string, Tally> tallies_;
};

}  // namespace whelp
