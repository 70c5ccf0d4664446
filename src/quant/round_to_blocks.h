#pragma once

#include <span>
#include <string_view>

#include "core/host_tensor.h"

namespace whelp {

/// Refuses a weight that is not finite, or is too large for the type. `name` is that of its tensor.
void check_weights(std::span<const float> weights, DType type, std::string_view name);

/// Checks and rounds floats or other blocks, on all cores; see quant/rounding.h. The type may be f16 or f32 too. A
/// block depends only on its own weights, and on the `importance` of their columns if that is given.
HostTensor round_to_blocks(const TensorView& matrix, DType type, std::string_view name,
                           std::span<const float> importance = {});

}  // namespace whelp
