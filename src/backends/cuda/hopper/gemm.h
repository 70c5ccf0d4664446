#pragma once

#include "backends/cuda/runtime/kernels.h"

// GEMMs that have kernels for every GPU elsewhere, and faster ones here for Context::is_hopper.

namespace whelp::cuda::hopper {

/// Whether the kernels take a MatmulGelu or MatmulGeluGrad.
bool suits(const op::Matmul& layout, const Instruction& call);

Launch matmul_gelu(const op::Matmul& layout, const Instruction& call);

int64_t gelu_grad_scratch_bytes(const Operand& dx);
Launch matmul_gelu_grad(const op::Matmul& layout, const Instruction& call);

Launch matmul_swiglu(const Instruction& call);
Launch matmul_swiglu_grad(const Instruction& call);

bool suits(const op::IntegerMatmul& matmul, const Instruction& call);
Launch integer_matmul(const op::IntegerMatmul& matmul, const Instruction& call);

/// The last GEMM of a ProjectedAttentionGrad, dscores · keys, with the rotation's gradient as its epilogue.
Launch rotate_grad(const Context& context, const op::ProjectedAttentionGrad& fused, const Operand& dscores,
                   const Instruction& call);

}  // namespace whelp::cuda::hopper
