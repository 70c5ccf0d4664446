#pragma once

#include "graph/graph.h"

// The functions that append the operations of graph/ops/experts.h.

namespace whelp {

/// The outputs of op::Route. Only the first two carry gradients.
struct Routing {
  Value weights, probabilities, picks, chosen, offsets, choices, slots;
};
Routing route(Value logits, const op::Route& rule, bool with_picks = false);

Value expert_matmul(const Routing& routing, Value x, Value matrices, const op::ExpertMatmul& matmul = {},
                    Value scales = {});

/// It scales each slot by the routing's weight.
Value expert_swiglu(const Routing& routing, Value gate_up);

}  // namespace whelp
