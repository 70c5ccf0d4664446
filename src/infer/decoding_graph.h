#pragma once

#include <string>

#include "infer/block_manager.h"
#include "models/passes.h"

namespace whelp {

namespace port {
/// [sequences]: the index in kTokens of each one's last token.
constexpr const char* kPredicted = "predicted";
/// [sequences]: see Pass::Recurrence.
constexpr const char* kRecentCount = "recent_count";
/// [sequences, kSamplingWords] and [sequences]: op::Sample's settings and its tokens.
constexpr const char* kSampling = "sampling";
constexpr const char* kSampled = "sampled";
/// [sequences, CacheSize::table_blocks], for the layers with a window.
std::string block_tables(int32_t window);
/// [sequences, 2]: see Pass::Cache.
constexpr const char* kStateSlots = "state_slots";
}  // namespace port

/// A pass that goes on from what the layers remember: a KV cache, pooled states, and a state if its shape has one.
struct Decoding {
  enum class Kind : uint8_t {
    /// kTokens, kPositions → the kLogits of every token
    scores,
    /// kTokens, kPositions, kPredicted, kSampling → kLogits and kSampled, for each sequence's last token
    prefill,
    /// Likewise for a length of 1, but its tokens and positions are those that the last sampling left in the variables.
    /// So it runs again and again with no word from the host.
    step,
  };
  Kind kind = Kind::scores;
  WeightForm weights = WeightForm::trained;
  /// The tokens that may be sampled.
  int64_t classes = 0;

  /// The pass takes block_tables for each of its pools.
  CacheSize cache;
  /// Of each pool of states. If not 0, the pass takes kStateSlots.
  int64_t state_rows = 0;
  /// Of a state. A sparse step with a packed one takes kRecentCount too.
  int slot = 0;
  bool sparse = false;
};

/// The variables through which one sampled token leads to the next: see op::Sample.
struct SamplerVariables {
  SamplerVariables(int64_t sequences, int64_t classes, int slot);

  VariableName tokens, positions, seen;
};

/// Its logits are in f32. A token at position −1 is padding.
Graph decoding_graph(const Architecture& model, const PassShape& shape, const Decoding& decoding);

}  // namespace whelp
