#include "generate/evaluator.h"

#include <algorithm>
#include <deque>

#include "core/error.h"
#include "data/batches.h"
#include "formats/messages.h"

namespace whelp {
namespace {

/// `length` tokens of each sequence, from `first` on. Past their end, the tokens are not scored.
Batch chunk_of(const Batch& windows, int64_t first, int64_t length) {
  Batch chunk = Batch::blank(windows.sequences(), length);
  const int64_t count = std::min(length, windows.length - first);
  for (int64_t sequence = 0; sequence < windows.sequences(); ++sequence) {
    for (const auto field : {&Batch::tokens, &Batch::positions, &Batch::targets}) {
      std::copy_n(&(windows.*field)[sequence * windows.length + first], count, &(chunk.*field)[sequence * length]);
    }
  }
  return chunk;
}

}  // namespace

Plan plan_evaluation(Device& device, const Architecture& model, const PassShape& shape, CodeSource codes) {
  return {device, evaluation_graph(model, shape, codes)};
}

Evaluator::Evaluator(Runtime& runtime, const Plan& plan, const PassShape& shape, int64_t window)
    : shape_(shape), window_(window > 0 ? window : shape.length), executable_(runtime.load(plan)) {
  if (window_ > shape.length && shape.state == StateForm::none) fail("a window of several chunks needs a state");
}

std::optional<Score> Evaluator::evaluate(TokenSpan tokens, const std::function<bool()>& cancelled) {
  if (tokens.size() < 2) refuse("the text has {}, but scoring needs at least 2", counted(tokens.size(), "token"));

  // Losses are read some batches late: the device never runs dry, and a cancellation has little to wait for.
  constexpr size_t kBatchesInFlight = 4;
  std::deque<PendingTensor> losses;
  double total = 0;
  const auto collect_until = [&](size_t left) {
    for (; losses.size() > left; losses.pop_front()) total += std::move(losses.front()).wait().values()[0];
  };

  const BatchShape shape{shape_.sequences, std::min(window_, tokens.size() - 1)};
  for (int64_t index = 0; index < evaluation_batch_count(tokens, shape); ++index) {
    const Batch windows = evaluation_batch(tokens, shape, index);
    for (int64_t first = 0; first < windows.length && windows.targets[first] != kIgnored; first += shape_.length) {
      if (cancelled && cancelled()) return std::nullopt;
      const Batch chunk = chunk_of(windows, first, shape_.length);
      executable_.write<int32_t>(port::kTokens, chunk.tokens);
      executable_.write<int32_t>(port::kPositions, chunk.positions);
      executable_.write<int32_t>(port::kTargets, chunk.targets);
      executable_.run();
      losses.push_back(executable_.read(port::kLoss));
      collect_until(kBatchesInFlight);
    }
  }
  collect_until(0);
  return Score{total / static_cast<double>(tokens.size() - 1), tokens.size() - 1};
}

}  // namespace whelp
