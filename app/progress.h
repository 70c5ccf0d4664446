#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "whelp/train.h"

namespace whelp::app {

/// Shows a run's progress on standard error: a live bar on a terminal, and elsewhere a plain line now and then.
class ProgressDisplay {
 public:
  ProgressDisplay();
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay() { hide(); }

  /// Those that show notices and downloads. They refer to this.
  TrainCallbacks preparation_callbacks();

  void start(int64_t steps) { steps_ = steps; }
  void update(const TrainProgress& progress);
  /// Shows a large file as it comes from the hub. `total_bytes` is −1 if it is not known.
  void download(std::string_view file, int64_t bytes, int64_t total_bytes);
  /// Prints a line that stays, above the bar.
  void print(std::string_view line);
  void hide();

  /// As in "step  250/2000".
  [[nodiscard]] std::string label(int64_t step) const;

 private:
  using Clock = std::chrono::steady_clock;

  void draw();
  /// Whether it is time to show something again.
  bool is_due();
  [[nodiscard]] std::string figures(size_t room) const;
  [[nodiscard]] std::string bar(size_t cells, int64_t done_so_far, int64_t total) const;

  bool live_;
  bool colour_;
  bool unicode_;
  bool shown_ = false;
  int64_t steps_ = 1;
  int64_t losses_seen_ = 0;
  /// With a moving mean as its loss.
  TrainProgress latest_;
  Clock::time_point next_update_;
};

}  // namespace whelp::app
