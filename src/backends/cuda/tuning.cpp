#include "backends/cuda/tuning.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cuda/elementwise.h"
#include "core/error.h"

namespace whelp::cuda {
namespace {

/// Times launches as a step runs them: from a graph, so that the host's pace does not count.
class Stopwatch {
 public:
  explicit Stopwatch(cudaStream_t stream) : stream_(stream) {}

  double seconds(const Launch& launch, int repeats) {
    const Recording recording(stream_, [&](cudaStream_t stream) {
      check(cudaEventRecordWithFlags(start_.get(), stream, cudaEventRecordExternal), "timing a kernel");
      for (int i = 0; i < repeats; ++i) launch(stream);
      check(cudaEventRecordWithFlags(stop_.get(), stream, cudaEventRecordExternal), "timing a kernel");
    });
    recording.replay(stream_);
    check(cudaStreamSynchronize(stream_), "timing a kernel");
    return seconds_between(start_, stop_) / repeats;
  }

 private:
  cudaStream_t stream_;
  Event start_ = make_event(cudaEventDefault);
  Event stop_ = make_event(cudaEventDefault);
};

/// A first look drops the hopeless. The others take turns, so that a drifting clock favours none.
size_t race(cudaStream_t stream, const std::vector<Candidate>& candidates) {
  constexpr int kRounds = 3;
  constexpr double kSecondsPerTurn = 1e-3;
  constexpr double kHopeless = 1.3;
  Stopwatch stopwatch(stream);
  std::vector<double> first_look;
  first_look.reserve(candidates.size());
  for (const Candidate& candidate : candidates) {
    first_look.push_back(std::min(stopwatch.seconds(candidate.launch, 1), stopwatch.seconds(candidate.launch, 1)));
  }
  const double best = std::ranges::min(first_look);
  const int repeats = static_cast<int>(std::clamp(kSecondsPerTurn / best, 1.0, 8.0));

  std::vector<double> totals(candidates.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < candidates.size(); ++i) {
      totals[i] += first_look[i] > kHopeless * best ? std::numeric_limits<double>::infinity()
                                                    : stopwatch.seconds(candidates[i].launch, repeats);
    }
  }
  return std::ranges::min_element(totals) - totals.begin();
}

size_t fastest_index(const Context& context, Instruction trial, const ListCandidates& list) {
  std::vector<std::unique_ptr<CudaBuffer>> stand_ins;
  for (Operand& output : trial.outputs) {
    if (!output || output.transient) continue;
    output.pieces = {{stand_ins.emplace_back(std::make_unique<CudaBuffer>(output.bytes())).get(), 0}};
    fill_with_noise(output)(context.stream);
  }
  for (const Operand& input : trial.inputs) {
    if (input && input.transient && (is_float(input.dtype) || is_fp8(input.dtype)))
      fill_with_noise(input)(context.stream);
  }
  return race(context.stream, list(trial));
}

}  // namespace

Launch pick_fastest(Context& context, const std::string& problem, const Instruction& call, const ListCandidates& list) {
  const std::vector<Candidate> candidates = list(call);
  if (candidates.empty()) fail("device cuda has no kernel for {}", problem);
  if (context.options.deterministic || candidates.size() == 1) return candidates.front().launch;

  std::vector<std::string> names(candidates.size());
  std::ranges::transform(candidates, names.begin(), &Candidate::name);
  const auto race_now = [&] { return fastest_index(context, call, list); };
  return candidates[context.tuning.pick(context.name + ", " + problem, names, race_now)].launch;
}

}  // namespace whelp::cuda
