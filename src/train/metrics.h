#pragma once

#include <chrono>
#include <filesystem>

#include "formats/files.h"
#include "train/loss_chart.h"
#include "train/run_state.h"
#include "train/step.h"
#include "whelp/train.h"

namespace whelp {

/// metrics.jsonl, with a line for each step and each validation, and the chart of its losses.
class MetricsLog {
 public:
  /// Cuts off whatever the file holds past `state`, which the run is about to do again.
  MetricsLog(const std::filesystem::path& path, const RunState& state);

  void add_step(int64_t step, const StepFigures& figures, float rate, double tokens_per_s);
  void add_validation(const Validation& validation);
  void sync() { file_.sync(); }

  [[nodiscard]] const LossChart& chart() const { return past_.chart; }

 private:
  /// What the lines so far amount to.
  struct Past {
    LossChart chart;
    int64_t kept_bytes = 0;
    double seconds_before = 0;
  };

  static Past read_past(const std::filesystem::path& path, const RunState& state);
  void append(int64_t step, std::string_view fields);

  Past past_;
  LogFile file_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace whelp
