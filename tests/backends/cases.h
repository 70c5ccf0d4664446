#pragma once

#include <span>

#include "backends/trial.h"

namespace whelp::testing {

using Cases = std::vector<Case>;

Cases row_cases();
Cases primitive_cases();
/// Every row of nn/activations.cpp.
Cases activation_cases();
Cases conversion_cases();
Cases matmul_cases();
Cases embedding_cases();
Cases attention_cases();
Cases cached_attention_cases();
Cases convolution_cases();
Cases delta_rule_cases();
Cases cached_delta_rule_cases();
Cases loss_cases();
Cases clip_cases();
Cases optimizer_cases();
Cases neuron_cases();
Cases projection_cases();
/// Their integer results must be exact.
Cases code_cases();
Cases scaled_code_cases();
Cases gemv_cases();
Cases sample_cases();
Cases route_cases();
Cases expert_matmul_cases();
Cases expert_layer_cases();
/// For a device that stacks matmuls.
Cases swiglu_cases();
Cases qk_rotary_cases();
Cases lora_cases();
Cases gated_norm_cases();
/// The MLPs that the rules of graph/fusion/stacked.cpp look for.
Cases stacked_mlp_cases();
/// Of every type: the weights of blocks.
Cases block_cases();
/// Where a device may round x, it has nothing to lose.
Cases block_matmul_cases(std::span<const DType> types);
/// Here it has.
Cases fused_block_cases(std::span<const DType> types);
/// All of those above.
Cases all_cases();

/// The heads of today's models, over documents of very uneven lengths. The reference takes up to a second for each.
Cases document_attention_cases();
Cases large_delta_rule_cases();

/// With more tiles than a GPU has multiprocessors, which is too much for the reference.
Cases large_attention_cases();
Cases large_projection_cases();
Cases large_stacked_cases();
Cases large_expert_cases();
/// Its floats do not fit the scratch. The reference takes seconds.
Cases large_block_cases();

/// Pieces of 64 rows, or of a few hundred, end within their experts, their slots and their tokens.
Cases cut_expert_cases();
Cases cut_block_cases();

/// Lone matmuls, whose casts see the very same numbers on every device.
Cases fp8_matmul_cases();
/// Of matrices that are kept in fp8.
Cases frozen_fp8_cases();
/// Chains, in which other roundings flip some codes.
Cases fp8_block_cases();

}  // namespace whelp::testing
