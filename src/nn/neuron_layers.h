#pragma once

#include "graph/neuron_functions.h"
#include "nn/scope.h"

// BDH's layers, each in the form that the pass calls for. graph/ops/neurons.h has the shapes.

namespace whelp {

struct NeuronSizes {
  int heads;
  int64_t neurons;
  int64_t width;
};

/// Neuron matrices. Files hold an encoder as [heads, width, neurons].
Value encoder_matrix(const Scope& scope, const NeuronSizes& sizes, float deviation, const Quantization& quantization);
Value decoder_matrix(const Scope& scope, const NeuronSizes& sizes, float deviation, const Quantization& quantization);

/// Every neuron's input, before its ReLU.
Value excite(const Scope& scope, Value x, Value encoder, int heads);
/// The same from head vectors. It may be 0 where `excitation` is not above 0.
Value excite_fired(const Scope& scope, Value vectors, Value encoder, Value excitation);
Value read_out(const Scope& scope, Value y, Value decoder);

/// Linear attention over x, whose keys are the rotated neurons that fire. The result is in a type with the range of
/// f32.
Value recall(const Scope& scope, Value excitation, Value x, int heads);

/// Whether a forward pass has these layers.
bool has_neuron_layers(const Graph& graph);

/// Tokens that a packed state keeps exact beside it, while decoding, before they must be folded in.
constexpr int64_t kRecentTokens = 64;

/// Folds the recent tokens of a decoding step's packed states into them, and leaves none.
Graph folding_graph(const Graph& step);

}  // namespace whelp
