#pragma once

#include <optional>

#include "graph/functions.h"
#include "models/architecture.h"
#include "models/inference_weights.h"
#include "quant/low_bit_matmuls.h"

// The graphs that run a model. All come from its one function, and share its weights by name.

namespace whelp {

/// Names of inputs and outputs. Inputs are i32 [sequences · length] unless they say otherwise.
namespace port {
constexpr const char* kTokens = "tokens";
constexpr const char* kPositions = "positions";
/// The next token, or kIgnored.
constexpr const char* kTargets = "targets";
/// [sequences]: each one's slot in the cache.
constexpr const char* kSlots = "slots";
/// [sequences]: the index in kTokens of each one's last token.
constexpr const char* kPredicted = "predicted";
/// [sequences]: see Pass::Recurrence.
constexpr const char* kRecentCount = "recent_count";
/// f32 [1]: the sum over the scored tokens.
constexpr const char* kLoss = "loss";
/// Columns past the vocabulary are padding.
constexpr const char* kLogits = "logits";
/// [sequences, kSamplingWords] and [sequences]: op::Sample's settings and its tokens.
constexpr const char* kSampling = "sampling";
constexpr const char* kDrawn = "drawn";
/// What a Tap holds.
constexpr const char* kQkv = "qkv";
constexpr const char* kExcitation = "excitation";
constexpr const char* kKeys = "keys";
}  // namespace port

/// Whether a recurrent model carries its state from one run to the next, and in which form.
enum class StateForm : uint8_t { none, f32, int8 };

struct PassShape {
  int64_t sequences = 1;
  int64_t length = 1;
  DType precision = DType::f32;
  /// See Pass::packed.
  bool packed = false;
  StateForm state = StateForm::none;
  /// See LossShape::chunk_tokens.
  int64_t loss_chunk = 0;
  /// See Pass::stacked.
  bool stacked = false;

  [[nodiscard]] int64_t tokens() const { return sequences * length; }
};

/// Adds kTokens and kPositions to a graph, and gives the logits of every token.
Value add_logits(Graph& graph, const Architecture& model, const PassShape& shape, bool training = false);

/// The logits and their loss, for run_with_targets. Without a form of the weights, each run quantizes the low-bit
/// matrices, as in training.
Graph evaluation_graph(const Architecture& model, const PassShape& shape, std::optional<WeightForm> weights = {});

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

/// kTokens, kPositions → the values of one layer's tap, whose heads and group are copied to `tap`.
Graph tapped_graph(const Architecture& model, const PassShape& shape, WeightForm weights, int layer, Tap& tap);
int count_tapped_layers(const Architecture& model);

/// In the order that the model declares them.
std::vector<Parameter> parameters_of(const Architecture& model);

}  // namespace whelp
