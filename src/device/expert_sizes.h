#pragma once

#include "device/instruction.h"

namespace whelp {

/// The sizes of an instruction whose first inputs are op::Routes.
struct ExpertSizes {
  int64_t experts, tokens, top_k, slots;

  explicit ExpertSizes(const Instruction& call)
      : experts(call.inputs[op::Routes::kOffsets].elements() - 1),
        tokens(call.inputs[op::Routes::kSlots].rows()),
        top_k(call.inputs[op::Routes::kSlots].columns()),
        slots(tokens * top_k) {}
};

}  // namespace whelp
