#pragma once

#include <optional>
#include <span>

#include "graph/functions.h"
#include "models/architecture.h"
#include "models/inference_weights.h"
#include "models/loss.h"
#include "quant/low_bit_matmuls.h"

// The graphs that run a model. All come from its one function, and share its weights by name.

namespace whelp {

/// Names of inputs and outputs. Inputs are i32 [sequences · length] unless they say otherwise.
namespace port {
constexpr const char* kTokens = "tokens";
constexpr const char* kPositions = "positions";
/// Columns past the vocabulary are padding.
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
  /// See LossShape::chunk_tokens.
  int64_t loss_chunk = 0;
  /// See Pass::stacked.
  bool stacked = false;
  /// See LossShape::per_token. The logits are then in f32.
  bool token_losses = false;

  [[nodiscard]] int64_t tokens() const { return sequences * length; }
};

Value per_token_input(Graph& graph, const char* name, const PassShape& shape);
/// Refuses a shape that the model cannot take.
Pass begin_pass(const Architecture& model, const PassShape& shape, Value positions);

/// What its layers declare.
inline ModelMemory memory_of(const Architecture& model) { return model.layers().memory(); }

/// Adds kTokens and kPositions to a graph, and the forward pass up to the output head.
OutputHead add_forward(Graph& graph, const Architecture& model, const PassShape& shape, bool training = false);
/// And the head too, for every token.
Value add_logits(Graph& graph, const Architecture& model, const PassShape& shape);

/// The logits and their loss, for run_with_targets. Without a form of the weights, each run quantizes the low-bit
/// matrices, as in training.
Graph evaluation_graph(const Architecture& model, const PassShape& shape, std::optional<WeightForm> weights = {});

/// Writes the inputs that say what the text is: tokens, positions and, if the model asks, the lengths of their
/// documents.
void write_text(Executable& executable, std::span<const int32_t> tokens, std::span<const int32_t> positions,
                std::span<const int32_t> lengths);

}  // namespace whelp
