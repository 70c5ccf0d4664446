#include "infer/evaluator.h"

#include <algorithm>
#include <deque>

#include "core/arithmetic.h"
#include "core/error.h"
#include "data/batches/windows.h"
#include "io/messages.h"
#include "models/loss.h"

namespace whelp {
namespace {

/// How far into the sequences the last label lies.
int64_t labelled_length(const Batch& batch) {
  int64_t length = 0;
  for (int64_t i = 0; i < std::ssize(batch.targets); ++i) {
    if (batch.targets[i] != kIgnored) length = std::max(length, i % batch.length + 1);
  }
  return length;
}

}  // namespace

Plan plan_evaluation(Device& device, const Architecture& model, PassShape shape, std::optional<WeightForm> weights) {
  shape.stacked = !weights && device.info().stacks_matmuls;
  return {device, evaluation_graph(model, shape, weights)};
}

Plan plan_largest_evaluation(const Runtime& runtime, const Architecture& model, WeightForm weights, PassShape& shape,
                             int64_t most_bytes) {
  Device& device = runtime.device();
  for (;; shape.sequences = ceil_div(shape.sequences, 2)) {
    try {
      Plan plan = plan_evaluation(device, model, shape, weights);
      const bool fits = runtime.missing_bytes({&plan, 1}) <= std::min(most_bytes, device.available_bytes());
      if (fits || shape.sequences == 1) return plan;
    } catch (const Error&) {
      if (shape.sequences == 1) throw;
    }
  }
}

Evaluator::Evaluator(Runtime& runtime, const Plan& plan, const PassShape& shape, int64_t window)
    : shape_(shape), window_(window > 0 ? window : shape.length), executable_(runtime.load(plan)) {
  if (window_ > shape.length && shape.state == StateForm::none) fail("a window of several chunks needs a state");
}

std::optional<Score> Evaluator::evaluate(TokenSpan tokens, const std::function<bool()>& cancelled) {
  if (tokens.size() < 2) refuse("the text has {}, but scoring needs at least 2", counted(tokens.size(), "token"));
  return evaluate(*windows_of(tokens, std::min(window_, tokens.size() - 1)), cancelled);
}

std::optional<Score> Evaluator::evaluate(const Examples& examples, const std::function<bool()>& cancelled) {
  if (examples.packed() && !shape_.packed) fail("rows that share a sequence need a packed pass");

  // Losses are read some batches late: the device never runs dry, and a cancellation has little to wait for.
  constexpr size_t kLossesInFlight = 8;
  std::deque<PendingTensor> losses;
  double total = 0;
  const auto collect_until = [&](size_t left) {
    for (; losses.size() > left; losses.pop_front()) total += std::move(losses.front()).wait().values()[0];
  };

  for (int64_t index = 0; index < ceil_div(examples.sequences(), shape_.sequences); ++index) {
    const Batch windows = examples.evaluation_batch(shape_.sequences, index);
    for (int64_t first = 0, end = labelled_length(windows); first < end; first += shape_.length) {
      if (cancelled && cancelled()) return std::nullopt;
      const Batch chunk = windows.chunk(first, shape_.length);
      write_text(executable_, chunk.tokens, chunk.positions, chunk.lengths);
      std::ranges::move(run_with_targets(executable_, chunk.targets), std::back_inserter(losses));
      collect_until(kLossesInFlight);
    }
  }
  collect_until(0);
  return Score{total / static_cast<double>(examples.label_count()), examples.label_count()};
}

}  // namespace whelp
