#pragma once

#include "backends/cuda/runtime/kernels.h"

// Elementwise work that follows a GEMM when the library's epilogue does not do it. Outputs may be the inputs.

namespace whelp::cuda {

Launch apply_gelu(const Operand& x, const Operand& y);

Launch apply_gelu_grad(const Operand& dy, const Operand& x, const Operand& dx);

/// Gives a tensor values like a model's. On zeros or NaNs, a GEMM draws less power and runs unlike itself.
Launch fill_with_noise(const Operand& target);

}  // namespace whelp::cuda
