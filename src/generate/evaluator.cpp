#include "generate/evaluator.h"

#include <deque>

#include "core/error.h"
#include "data/batches.h"
#include "formats/messages.h"

namespace whelp {

Plan plan_evaluation(Device& device, const Architecture& model, const PassShape& shape) {
  return {device, evaluation_graph(model, shape)};
}

Evaluator::Evaluator(Runtime& runtime, const Plan& plan, const PassShape& shape)
    : shape_(shape), executable_(runtime.load(plan)) {}

std::optional<Score> Evaluator::evaluate(TokenSpan tokens, const std::function<bool()>& cancelled) {
  if (tokens.size() < 2) refuse("the text has {}, but scoring needs at least 2", counted(tokens.size(), "token"));

  // Losses are read some batches late: the device never runs dry, and a cancellation has little to wait for.
  constexpr size_t kBatchesInFlight = 4;
  std::deque<PendingTensor> losses;
  double total = 0;
  const auto collect_until = [&](size_t left) {
    for (; losses.size() > left; losses.pop_front()) total += std::move(losses.front()).wait().values()[0];
  };

  const BatchShape shape{shape_.sequences, shape_.length};
  for (int64_t index = 0; index < evaluation_batch_count(tokens, shape); ++index) {
    if (cancelled && cancelled()) return std::nullopt;
    const Batch batch = evaluation_batch(tokens, shape, index);
    executable_.write<int32_t>(port::kTokens, batch.tokens);
    executable_.write<int32_t>(port::kPositions, batch.positions);
    executable_.write<int32_t>(port::kTargets, batch.targets);
    executable_.run();
    losses.push_back(executable_.read(port::kLoss));
    collect_until(kBatchesInFlight);
  }
  collect_until(0);
  return Score{total / static_cast<double>(tokens.size() - 1), tokens.size() - 1};
}

}  // namespace whelp
