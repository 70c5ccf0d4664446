#pragma once

#include <string_view>

#include "graph/ops/optimizer.h"

// The checks that unscale_clip and update_loss_scale share with Optimizer. They refuse in the name of `function`.

namespace whelp {

/// Infinity becomes 0, which clips as little.
double checked_max_norm(std::string_view function, double max_norm);

/// With the bounds of training.
op::UpdateLossScale checked_scaling_policy(std::string_view function, int growth_interval, double backoff);

}  // namespace whelp
