#pragma once

#include <span>

#include "backends/cuda/runtime/kernels.h"

// Sums over rows, in a fixed order: groups of rows leave partial sums in scratch, and a second kernel adds those.

namespace whelp::cuda {

int64_t column_sums_scratch_bytes(const Context& context, const Operand& x);

Launch sum_columns(const Context& context, const Operand& x, const Operand& sums, Address scratch);

/// Multiplies `dy` in place by GELU's slope at `x`, and sums the result in the same pass.
Launch sum_columns_of_gelu_grad(const Context& context, const Operand& dy, const Operand& x, const Operand& sums,
                                Address scratch);

/// Adds up f32 [outputs.size(), groups, columns] over the groups, for up to three outputs, which may be absent.
Launch finish_column_sums(const float* partial_sums, int groups, int64_t columns, std::span<const Operand> outputs);

}  // namespace whelp::cuda
