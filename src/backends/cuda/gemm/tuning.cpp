#include "backends/cuda/gemm/tuning.h"

#include <algorithm>

#include "backends/cuda/elementwise/elementwise.h"
#include "core/error.h"

namespace whelp::cuda {
namespace {

/// Times launches as a step runs them: from a CUDA graph, so that the host's pace does not count.
class Stopwatch {
 public:
  explicit Stopwatch(cudaStream_t stream) : stream_(stream) {}

  double seconds(const Launch& launch, int repeats) {
    const CudaGraph cuda_graph(stream_, [&](cudaStream_t stream) {
      check(cudaEventRecordWithFlags(start_.get(), stream, cudaEventRecordExternal), "timing a kernel");
      for (int i = 0; i < repeats; ++i) launch(stream);
      check(cudaEventRecordWithFlags(stop_.get(), stream, cudaEventRecordExternal), "timing a kernel");
    });
    cuda_graph.replay(stream_);
    check(cudaStreamSynchronize(stream_), "timing a kernel");
    return seconds_between(start_, stop_) / repeats;
  }

 private:
  cudaStream_t stream_;
  Event start_ = make_event(cudaEventDefault);
  Event stop_ = make_event(cudaEventDefault);
};

/// Autotuning. A first look leaves a few finalists. They take turns, so that a drifting clock favours none. A run waits
/// for all its races before its first step, so slow kernels, whose times vary least, get fewer turns.
size_t race(cudaStream_t stream, const std::vector<Candidate>& candidates) {
  constexpr size_t kMostFinalists = 4;
  constexpr double kMostRounds = 3;
  constexpr double kSecondsPerTurn = 1e-3;
  constexpr double kSecondsPerFinalist = 4e-3;
  constexpr double kHopeless = 1.3;
  struct Runner {
    size_t index;
    double seconds;
  };
  Stopwatch stopwatch(stream);
  std::vector<Runner> runners;
  runners.reserve(candidates.size());
  for (const Candidate& candidate : candidates) {
    double seconds = stopwatch.seconds(candidate.launch, 1);
    // The first of all finds the device cold.
    if (runners.empty() || seconds < kSecondsPerTurn)
      seconds = std::min(seconds, stopwatch.seconds(candidate.launch, 1));
    runners.push_back({runners.size(), seconds});
  }
  std::ranges::stable_sort(runners, {}, &Runner::seconds);
  const double best = runners.front().seconds;
  runners.resize(std::min(runners.size(), kMostFinalists));
  std::erase_if(runners, [&](const Runner& runner) { return runner.seconds > kHopeless * best; });

  const int repeats = static_cast<int>(std::clamp(kSecondsPerTurn / best, 1.0, 8.0));
  const int rounds = static_cast<int>(std::clamp(kSecondsPerFinalist / best, 1.0, kMostRounds));
  for (Runner& runner : runners) runner.seconds = 0;
  for (int round = 0; round < rounds && runners.size() > 1; ++round) {
    for (Runner& runner : runners) runner.seconds += stopwatch.seconds(candidates[runner.index].launch, repeats);
  }
  return std::ranges::min(runners, {}, &Runner::seconds).index;
}

size_t fastest_index(const Context& context, Instruction trial, const ListCandidates& list) {
  std::vector<std::unique_ptr<CudaBuffer>> stand_ins;
  for (Operand& output : trial.outputs) {
    if (output.transient && output.accumulate) fill_with_noise(output)(context.stream);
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
