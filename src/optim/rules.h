#pragma once

#include <string_view>

#include "optim/optimizer.h"

// What the optimizers are written with.

namespace whelp {

/// The names of an optimizer's state. A null one is not kept.
struct StateNames {
  const char* optimizer = nullptr;
  const char* count = nullptr;
  const char* m = nullptr;
  const char* v = nullptr;
};

UpdateInputs inputs_with_state(const OptimizerStep& step, const StateNames& names);
op::Update decays_of(const OptimizerStep& step);

void add_step(const AdamWRule& rule, const OptimizerStep& step, float lr_factor = 1);
void add_step(const MuonRule& rule, const OptimizerStep& step);

}  // namespace whelp
