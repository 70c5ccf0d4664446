#pragma once

#include "graph/graph.h"
#include "models/architecture.h"

namespace whelp {

/// How a runtime that only runs a model holds its matrices. Low-bit ones are packed in every form.
enum class WeightForm : uint8_t {
  /// As a trainer does, so that both can share them.
  trained,
  /// With a row for each output, which is what a Gemv reads.
  rows,
  /// Likewise, as int8 codes with a scale for each row. A recurrent model gets its own low-bit products instead.
  int8,
};

/// The variables that take a parameter's place in those forms.
VariableName rows_name(const Parameter& matrix);
VariableName row_scales_name(const Parameter& matrix);

/// Rewrites a forward pass to read its matrices in a form. Where that allows, a product of a few rows becomes thin.
void use_inference_weights(Graph& graph, const Architecture& model, WeightForm form);

}  // namespace whelp
