#pragma once

#include "graph/graph.h"
#include "whelp/nn.h"

// BDH's layers, which are recorded as those of whelp/nn.h are. graph/ops/neurons.h has the shapes.

namespace whelp::nn {

struct NeuronSizes {
  int heads = 1;
  /// In each head.
  int64_t neurons = 1;
  int64_t width = 1;
};

/// A row for each neuron of each head.
struct NeuronMatrix {
  Table rows;
  int heads = 1;
};

/// Files hold an encoder as [heads, width, neurons].
NeuronMatrix encoder_matrix(const Scope& scope, const NeuronSizes& sizes, float deviation,
                            const Quantization& quantization);
NeuronMatrix decoder_matrix(const Scope& scope, const NeuronSizes& sizes, float deviation,
                            const Quantization& quantization);
/// As `table`, but files hold it as [width, entries], under the scope's own name.
Table transposed_table(const Scope& scope, int64_t entries, int64_t width, float deviation);

/// Every neuron's input, before its ReLU.
Value excite(const Value& x, const NeuronMatrix& encoder);
/// Linear attention over x, whose keys are the rotated neurons that fire, and then a LayerNorm without parameters. It
/// gives a row for each head. The scope names the layer's state, so each layer needs its own.
Value recall(const Scope& scope, const Value& excitation, const Value& x, int heads);
/// dropout(relu(excitation) · relu(each head's row of `recalled` against its neurons))
Value gate_neurons(const Value& excitation, const Value& recalled, const NeuronMatrix& encoder, float dropout);
Value read_out(const Value& neurons, const NeuronMatrix& decoder);

}  // namespace whelp::nn
