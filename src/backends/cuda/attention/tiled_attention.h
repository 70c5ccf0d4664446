#pragma once

#include "backends/cuda/runtime/kernels.h"

// Attention for whatever cuDNN does not take: any type, any head size, packed documents.

namespace whelp::cuda {

/// Throws if it is above op::Attention::kMaxHeadSize.
int checked_head_size(const HeadSizes& sizes);

Launch tiled_attention(const op::Attention& attention, const Instruction& call);

/// The scratch is as large as the log_sums.
Launch tiled_attention_grad(const Context& context, const op::Attention& attention, const Instruction& call);

}  // namespace whelp::cuda
