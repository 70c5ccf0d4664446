#pragma once

#include <map>

#include "device/runtime.h"

namespace whelp {

/// Rounds frozen matrices to e4m3, on every core, and writes their codes and scales; see quant/frozen_weights.h. A
/// scale is the least power of two with which all of a matrix, or of the stack that it is in, fits the format.
void write_in_fp8(Runtime& runtime, const std::map<VariableName, TensorView>& matrices);

}  // namespace whelp
