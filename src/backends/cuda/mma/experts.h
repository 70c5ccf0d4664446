#pragma once

#include "backends/cuda/experts/problem.h"

// Grouped matmuls on the tensor cores, for 16-bit types whose rows are whole vectors of 8 elements.

namespace whelp::cuda::mma {

Launch grouped_matmul(const GroupedMatmul& problem);
Launch outer_products(const GroupedOuterProducts& problem);

}  // namespace whelp::cuda::mma
