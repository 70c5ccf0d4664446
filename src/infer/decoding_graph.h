#pragma once

#include "models/passes.h"

namespace whelp {

namespace port {
/// [sequences]: each one's slot in the cache.
constexpr const char* kSlots = "slots";
/// [sequences]: the index in kTokens of each one's last token.
constexpr const char* kPredicted = "predicted";
/// [sequences]: see Pass::Recurrence.
constexpr const char* kRecentCount = "recent_count";
/// [sequences, kSamplingWords] and [sequences]: op::Sample's settings and its tokens.
constexpr const char* kSampling = "sampling";
constexpr const char* kDrawn = "drawn";
}  // namespace port

/// A pass that goes on from a key-value cache or, if its shape has one, from a recurrent state.
struct Decoding {
  enum class Kind : uint8_t {
    /// kTokens, kPositions → the kLogits of every token
    scores,
    /// kTokens, kPositions, kPredicted, kSampling → kLogits and kDrawn, for each sequence's last token
    chunk,
    /// Likewise for a length of 1, but its tokens and positions are those that the last draw left in the variables. So
    /// it runs again and again with no word from the host.
    step,
  };
  Kind kind = Kind::scores;
  WeightForm weights = WeightForm::trained;
  /// The tokens that may be drawn.
  int64_t classes = 0;

  /// Of a cache, which takes kSlots too.
  int64_t slot_count = 1;
  int64_t capacity = 1;
  /// Of a state. A sparse step with a packed one takes kRecentCount too.
  int slot = 0;
  bool sparse = false;
};

/// The variables through which one draw leads to the next: see op::Sample.
struct DrawVariables {
  DrawVariables(int64_t sequences, int64_t classes, int slot);

  VariableName tokens, positions, seen;
};

/// Its logits are wide. A token at position −1 is padding.
Graph decoding_graph(const Architecture& model, const PassShape& shape, const Decoding& decoding);

}  // namespace whelp
