#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/host_tensor.h"

namespace whelp {

/// Refuses a weight that is not finite, or is too large for the type. `name` is that of its tensor.
void check_weights(std::span<const float> weights, DType type, std::string_view name);

/// A weight for the errors in each column, where there is no data to tell. The few inputs that are far larger than the
/// rest tend to meet a column with an outlier, or one that training has kept small. It is empty if the type has no use
/// for it.
std::vector<float> guess_importance(const TensorView& matrix, DType type);

/// Checks and rounds floats or other blocks, on all cores; see quant/rounding.h. The type may be f16 or f32 too. A
/// block depends only on its own weights and the `importance` of their columns, which by default is guessed.
HostTensor round_to_blocks(const TensorView& matrix, DType type, std::string_view name,
                           std::span<const float> importance = {});

}  // namespace whelp
