#pragma once

#include <cstdint>

#include "train/config/settings.h"

namespace whelp {

/// Of a step, counted from 0: a linear warm-up to `lr`, then a decay that would reach `min_lr` at `steps`. The
/// decay takes the last `decay_fraction` of the steps after the warm-up.
double learning_rate(const Settings& settings, int64_t step);

}  // namespace whelp
