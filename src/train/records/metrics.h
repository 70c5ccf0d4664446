#pragma once

#include <chrono>
#include <filesystem>
#include <string_view>
#include <variant>
#include <vector>

#include "io/files.h"
#include "io/tensorboard.h"
#include "train/records/loss_chart.h"
#include "train/records/run_state.h"
#include "train/step/step.h"
#include "whelp/train.h"

namespace whelp {

/// metrics.jsonl, with a line for each step and each validation, and two views of it: the chart of its losses, and
/// TensorBoard's events beside it. Each process makes the views anew from the lines, so they need no care in a crash.
class MetricsLog {
 public:
  /// Cuts off whatever the file holds past `state`, which the run is about to do again.
  MetricsLog(const std::filesystem::path& path, const RunState& state);

  void add_step(int64_t step, const StepFigures& figures, float lr, double tokens_per_s);
  void add_validation(const Validation& validation);
  void sync() { file_.sync(); }

  [[nodiscard]] const LossChart& chart() const { return past_.chart; }
  [[nodiscard]] int64_t skipped_steps() const { return past_.skipped_steps; }

 private:
  /// What the lines so far amount to.
  struct Past {
    LossChart chart;
    int64_t kept_bytes = 0;
    int64_t skipped_steps = 0;
    double seconds_before = 0;
  };

  /// A key of a line, and a scalar in TensorBoard.
  struct Figure {
    std::string_view name;
    std::variant<float, bool> value;
  };

  static Past read_past(const std::filesystem::path& path, const RunState& state);
  void replay_events(const std::filesystem::path& path, const RunState& state);
  void append(int64_t step, const std::vector<Figure>& figures);

  Past past_;
  LogFile file_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  /// When the run would have begun if it had never paused, in seconds since 1970.
  double origin_;
  EventFile events_;
};

}  // namespace whelp
