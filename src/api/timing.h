#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <vector>

#include "device/cost.h"
#include "device/plan.h"
#include "whelp/bench.h"

// How every workload of bench() is timed.

namespace whelp {

constexpr double kGibibyte = 1 << 30;

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

/// The median of five rounds, after one to warm up. `seconds_per_step` runs as many steps as it is told.
double median_step_seconds(const std::function<double(int)>& seconds_per_step,
                           const std::function<bool()>& should_stop);

struct TimedCall {
  Instruction call;
  double seconds = 0;
};

/// Each of a plan's nodes, with the median of the times that `profile` gives it.
std::vector<TimedCall> time_calls(const Plan& plan, const std::function<std::vector<double>()>& profile);

/// The slowest first. For `positions`, see Cost.
std::vector<OperationTime> summarize(std::span<const TimedCall> calls, const Ceilings& ceilings,
                                     std::span<const int32_t> positions = {});

}  // namespace whelp
