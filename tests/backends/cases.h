#pragma once

#include "backends/trial.h"

namespace whelp::testing {

using Cases = std::vector<Case>;

Cases row_cases();
Cases matmul_cases();
Cases embedding_cases();
Cases attention_cases();
Cases cached_attention_cases();
Cases loss_cases();
Cases clip_cases();
Cases optimizer_cases();
Cases neuron_cases();
Cases projection_cases();
/// Their integer results must be exact.
Cases code_cases();
Cases scaled_code_cases();
Cases thin_matmul_cases();
Cases sample_cases();
/// All of those above.
Cases all_cases();

/// With more tiles than a GPU has multiprocessors, which is too much for the reference.
Cases large_attention_cases();
Cases large_projection_cases();

/// Lone products, whose casts see the very same numbers on every device.
Cases fp8_product_cases();
/// Chains, in which other roundings flip some codes.
Cases fp8_block_cases();

}  // namespace whelp::testing
