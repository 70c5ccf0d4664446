#pragma once

#include "backends/cuda/runtime/kernels.h"

// LoraUp and its gradient in one pass over the full-width tensor.

namespace whelp::cuda::mma {

/// Whether the kernels take these operands. `full_width` is the result, or its gradient.
bool suits(const op::LoraUp& up, const Operand& b, const Operand& full_width);

/// It writes only the bands.
Launch lora_up(const Context& context, const op::LoraUp& up, const Instruction& call);

int64_t lora_up_grad_scratch_bytes(const Context& context, const op::LoraUp& up, const Instruction& call);
Launch lora_up_grad(const Context& context, const op::LoraUp& up, const Instruction& call);

}  // namespace whelp::cuda::mma
