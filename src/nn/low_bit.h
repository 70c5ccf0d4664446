#pragma once

#include "graph/graph.h"
#include "whelp/nn.h"

namespace whelp::nn {

/// torch.nn.Linear without a bias, whose matrix and input are rounded; see quant/low_bit_matmuls.h. It is never
/// stacked, since each matrix has a scale of its own.
Value low_bit_linear(const Scope& scope, const Value& x, int64_t outputs, const Quantization& quantization);

}  // namespace whelp::nn
