#pragma once

#include "backends/webgpu/runtime/lowering.h"

// Sums over rows, in a fixed order.

namespace whelp::webgpu {

/// What each element is multiplied by first: the same element of `x`, normalised by LayerNorm's statistics.
struct NormalFactor {
  Operand x;
  Operand statistics;
};

/// Sums `values` over all but its last `sums.elements()` elements. Groups of rows leave partial sums in the scratch.
void sum_columns(Lowering& out, const Operand& values, const Operand& sums, const NormalFactor& factor = {});

/// Adds up the arrays, each as large as `sums`, that lie one after another in `parts`.
Kernel add_parts(Slice parts, Slice sums, bool accumulate);

}  // namespace whelp::webgpu
