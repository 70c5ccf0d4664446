#include "api/timing.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "core/error.h"

namespace whelp {
namespace {

constexpr int kRounds = 5;
constexpr double kSecondsPerRound = 0.25;

double median(std::array<double, kRounds> values) {
  std::ranges::sort(values);
  return values[kRounds / 2];
}

/// The operation and the sizes that tell its uses apart.
std::string label_of(const Instruction& call) {
  const std::string_view name = traits(call.op).name;
  const auto output = std::ranges::find(call.outputs, true, &Operand::present);
  if (output == call.outputs.end() || call.op.is<op::GradientClip>()) return std::string(name);
  const TensorType& result = *output;
  const auto input = std::ranges::find(call.inputs, true, &Operand::present);
  const TensorType& first = input == call.inputs.end() ? result : *input;
  if (first == result || call.op.is<op::MuonDirections>()) return fmt::format("{} {}", name, result);
  return fmt::format("{} {} -> {}", name, first, result);
}

}  // namespace

double median_step_seconds(const std::function<double(int)>& seconds_per_step,
                           const std::function<bool()>& should_stop) {
  const auto time_round = [&](int steps) {
    if (should_stop && should_stop()) fail("stopped before the timing was complete");
    return seconds_per_step(steps);
  };
  const int steps = static_cast<int>(std::clamp(kSecondsPerRound / time_round(2), 1.0, 100.0));
  time_round(steps);
  std::array<double, kRounds> rounds{};
  for (double& round : rounds) round = time_round(steps);
  return median(rounds);
}

std::vector<TimedCall> time_calls(const Plan& plan, const std::function<std::vector<double>()>& profile) {
  std::array<std::vector<double>, kRounds> runs;
  std::ranges::generate(runs, profile);
  std::vector<TimedCall> calls;
  for (size_t node = 0; node < plan.graph.nodes.size(); ++node) {
    std::array<double, kRounds> times{};
    std::ranges::transform(runs, times.begin(), [&](const std::vector<double>& run) { return run[node]; });
    calls.push_back({plan.instruction(node), median(times)});
  }
  return calls;
}

std::vector<OperationTime> summarize(std::span<const TimedCall> calls, const Ceilings& ceilings,
                                     std::span<const int32_t> positions) {
  std::map<std::string, OperationTime> by_label;
  for (const auto& [call, seconds] : calls) {
    const std::string label = label_of(call);
    OperationTime& row = by_label[label];
    const double floor_seconds = ceilings.floor_seconds(Cost(call, positions));
    row = {label, row.calls + 1, row.ms + 1e3 * seconds, row.floor_ms + 1e3 * floor_seconds};
  }
  std::vector<OperationTime> rows;
  rows.reserve(by_label.size());
  for (auto& [label, row] : by_label) rows.push_back(std::move(row));
  std::ranges::sort(rows, std::greater{}, &OperationTime::ms);
  return rows;
}

}  // namespace whelp
