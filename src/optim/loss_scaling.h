#pragma once

#include "graph/graph.h"
#include "whelp/update_rules.h"

namespace whelp {

inline VariableName loss_scale_name() { return {Role::scaling, "loss_scale"}; }

/// The variable that holds a dynamic loss scale, f32 [1].
Value dynamic_loss_scale(Graph& graph, const LossScaling& scaling);

/// Appends its move at the end of a step.
void add_loss_scale_update(const LossScaling& scaling, Value found_inf);

}  // namespace whelp
