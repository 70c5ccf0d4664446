#pragma once

#include "graph/graph.h"

namespace whelp {

/// Replaces every Primitive, Split and Concat by an op::Elementwise.
///
/// With `fuses`, neighbours of one shape become one formula, together with the sums and casts among them, and only the
/// values that others read reach memory. The backward pass computes an activation's inner values again from its input,
/// so that input is all that is kept.
void make_formulas(Graph& graph, bool fuses);

}  // namespace whelp
