#pragma once

#include "graph/functions.h"
#include "graph/low_bit_products.h"
#include "models/architecture.h"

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
/// In the pass's precision. Columns past the vocabulary are padding.
constexpr const char* kLogits = "logits";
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
};

struct Scored {
  Value logits;
  Loss loss;
};

/// Adds kTokens, kPositions, kTargets → kLoss to a graph.
Scored add_scoring(Graph& graph, const Architecture& model, const PassShape& shape, bool training = false);

/// Nothing but add_scoring.
Graph evaluation_graph(const Architecture& model, const PassShape& shape, CodeSource codes = CodeSource::weights);

/// kTokens, kPositions, kSlots, kPredicted → kLogits [sequences, ≥ vocabulary], through a key-value cache with
/// `slot_count` slots of `capacity` tokens. A token at position −1 is padding. Prefill and decoding differ only in
/// their length.
Graph decoding_graph(const Architecture& model, const PassShape& shape, int64_t slot_count, int64_t capacity);

/// kTokens, kPositions, kPredicted → kLogits, for a recurrent model whose shape has a state. Low-bit matrices come from
/// their packed variables. A `sparse` graph has a length of 1 and, with a packed state, takes kRecentCount too.
Graph recurrent_graph(const Architecture& model, const PassShape& shape, bool sparse);

/// In the order that the model declares them.
std::vector<Parameter> parameters_of(const Architecture& model);

}  // namespace whelp
