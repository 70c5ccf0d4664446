#pragma once

#include "backends/cuda/runtime/kernels.h"

// Flash attention on Hopper's tensor cores, for heads of any multiple of 8 up to 256 in bf16 or f16: any length, GQA,
// sliding windows and packed documents. Dropout is for heads of up to 64 in bf16. Every sum has one owner and a fixed
// order, so results are the same on every run.

namespace whelp::cuda::hopper {

/// For an Attention or an AttentionGrad instruction.
bool takes_attention(const Context& context, const op::Attention& attention, const Instruction& call);

int64_t attention_scratch_bytes(const op::Attention& attention, const Instruction& call);
Launch attention(const Context& context, const op::Attention& attention, const Instruction& call);

/// For an AttentionGrad, or one with sums.
int64_t attention_grad_scratch_bytes(const op::Attention& attention, const Instruction& call);
Launch attention_grad(const Context& context, const op::Attention& attention, const Instruction& call);

}  // namespace whelp::cuda::hopper
