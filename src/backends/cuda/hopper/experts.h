#pragma once

#include "backends/cuda/experts/problem.h"

// Grouped matmuls in bf16 whose rows are whole vectors of 8 elements, for Context::is_hopper. They have no scales.

namespace whelp::cuda::hopper {

/// With a factor of 1, and not added to.
Launch grouped_matmul(const Context& context, const GroupedMatmul& problem);

/// Not transposed. The problem's y is the product, and may be null.
Launch grouped_swiglu(const Context& context, const GroupedMatmul& problem, const float* weights, void* activation);

int64_t tiles_across(const GroupedMatmul& problem);

/// Transposed. The problem's y is dgate_up. `dweights` is f32 [tiles across, slots], for sum_for_choices.
Launch grouped_swiglu_grad(const Context& context, const GroupedMatmul& problem, const float* weights, void* gate_up,
                           float* dweights);

Launch outer_products(const Context& context, const GroupedOuterProducts& problem);

}  // namespace whelp::cuda::hopper
