#pragma once

#include "quant/block_matmuls.h"

namespace whelp {

/// How a runtime that only runs a model holds its matrices. Low-bit ones are packed, or blocks, in every form.
enum class WeightForm : uint8_t {
  /// As a trainer does, so that both can share them.
  trained,
  /// With a row for each output, which is what a Gemv reads.
  rows,
  /// Likewise, as int8 codes with a scale for each row. Layers of neurons get their own low-bit matmuls instead.
  int8,
};

/// The variables that take a parameter's place in those forms.
VariableName rows_name(const Parameter& matrix);
VariableName row_scales_name(const Parameter& matrix);
/// The variable for Parameter::gain.
VariableName gain_name(const Parameter& weight);

/// Rewrites a forward pass to read its matrices in a form. Where that allows, a matmul of a few rows becomes a Gemv.
void use_inference_weights(Graph& graph, WeightForm form, BlockUse use = BlockUse::scoring);

}  // namespace whelp
