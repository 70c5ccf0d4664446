#pragma once

#include "optim/update.h"

// Muon (Jordan et al., 2024): the momentum of each hidden matrix, with its singular values pushed towards 1.

namespace whelp {

void add_muon_step(const MuonRule& rule, const OptimizerStep& step);

}  // namespace whelp
