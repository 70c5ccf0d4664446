#pragma once

#include "backends/cuda/runtime/kernels.h"

namespace whelp::cuda {

/// A LinearAttentionGrad up to its last product, dkeys = dscores · keys.
struct ScoresGradient {
  /// It also writes dvalues.
  Launch launch;
  /// In the scratch; masked, and mirrored about the diagonal.
  Operand dscores;
};

ScoresGradient scores_gradient(Context& context, const op::LinearAttention& attention, const Instruction& call);

}  // namespace whelp::cuda
