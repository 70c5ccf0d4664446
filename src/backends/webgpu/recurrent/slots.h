#pragma once

#include "backends/webgpu/runtime/lowering.h"
#include "core/error.h"

namespace whelp::webgpu {

/// Gives shaders/slots.wgsl its arguments, for one of the cached forms.
template <typename Cached>
void add_slots(Kernel& kernel, const Instruction& call) {
  const Operand& pool = call.inputs[Cached::kPool];
  if (pool.pieces.size() > 1) fail("this GPU cannot bind the recurrent states of {} sequences at once", pool.rows());
  kernel.buffers.insert({{"slots", whole(call.inputs[Cached::kSlots])}, {"pool", whole(pool)}});
  kernel.parameters["pool_rows"] = pool.rows();
}

}  // namespace whelp::webgpu
