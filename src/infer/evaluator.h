#pragma once

#include <functional>
#include <optional>

#include "data/batches/examples.h"
#include "device/runtime.h"
#include "models/passes.h"
#include "text/tokens.h"

namespace whelp {

/// Without a form of the weights, it reads them as a training step on that device does.
Plan plan_evaluation(Device& device, const Architecture& model, PassShape shape,
                     std::optional<WeightForm> weights = {});

/// Enough to keep a GPU busy while it evaluates.
constexpr int64_t kUsualBatchTokens = 1 << 13;
/// A batch whose size was left open stays within this, beside the weights.
constexpr int64_t kUsualBatchBytes = int64_t{1} << 30;

/// Halves the shape's sequences until the device takes the plan and has room for it, or one is left.
Plan plan_largest_evaluation(const Runtime& runtime, const Architecture& model, WeightForm weights, PassShape& shape,
                             int64_t most_bytes);

struct Score {
  /// The mean, in nats a token.
  double loss = 0;
  int64_t tokens = 0;
};

/// Scores every token of a text but the first, in consecutive windows, or the answers of rows.
class Evaluator {
 public:
  /// `plan` is plan_evaluation's, for the same shape. The runtime already holds the weights. A shape with a state
  /// scores a longer `window` chunk by chunk; 0 means the shape's length.
  Evaluator(Runtime& runtime, const Plan& plan, const PassShape& shape, int64_t window = 0);

  /// Needs two tokens or more. Asks `cancelled` before each run of the plan, and gives nothing once it says yes.
  std::optional<Score> evaluate(TokenSpan tokens, const std::function<bool()>& cancelled = {});
  /// Their sequences are no longer than the window. If they are packed, so is the shape.
  std::optional<Score> evaluate(const Examples& examples, const std::function<bool()>& cancelled = {});

 private:
  PassShape shape_;
  int64_t window_;
  Executable executable_;
};

}  // namespace whelp
