#pragma once

#include "backends/cuda/runtime/kernels.h"

// Flash attention on the tensor cores of sm_80 and later, in bf16 or f16, for heads of any multiple of 8: any length,
// GQA, dropout, sliding windows and packed documents. Every sum has one owner and a fixed order, so results are the
// same on every run.

namespace whelp::cuda::mma {

/// For an Attention or an AttentionGrad instruction.
bool takes(const op::Attention& attention, const Instruction& call);

/// Needs no scratch.
Launch attention_forward(const op::Attention& attention, const Instruction& call);

/// For an AttentionGrad instruction.
int64_t attention_backward_scratch_bytes(const op::Attention& attention, const Instruction& call);
Launch attention_backward(const op::Attention& attention, const Instruction& call);

}  // namespace whelp::cuda::mma
